from dplab.cli import app

app(prog_name="dplab")
