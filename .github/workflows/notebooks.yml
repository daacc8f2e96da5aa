# Runs every notebook and fails on any error. To use it in your own project, copy it and change the install line.
name: notebooks
on: [push, pull_request]
permissions:
  contents: read
jobs:
  nbval:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      # Elsewhere: pip install "git+<dplab's URL>". The dplab on PyPI is another project.
      - run: pip install ".[huggingface]"
      - run: pytest --nbval-lax --nbval-current-env notebooks
