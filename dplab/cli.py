"""The command line."""

import os
import shutil
import sys
from pathlib import Path

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """See, predict and tune data-parallel training."""


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy those that `folder` lacks. Returns the paths of all, in order."""
    package = Path(__file__).parent
    # A wheel carries them inside the package; a checkout has them beside it.
    originals = sorted(package.glob("notebooks/*.ipynb")) or sorted(package.parent.glob("notebooks/*.ipynb"))
    for original in originals:
        try:
            with original.open("rb") as source, (folder / original.name).open("xb") as copy:
                shutil.copyfileobj(source, copy)
        except FileExistsError:
            typer.echo(f"Kept your {original.name}")
    return [folder / original.name for original in originals]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context) -> None:
    """Copy the notebooks here, overwriting nothing, and open the first. Other options go to JupyterLab."""
    try:
        first = copy_notebooks(Path())[0]
    except OSError as error:
        sys.exit(f"Cannot copy the notebooks here ({error.strerror}); change to a folder that you can write to.")
    # Without default_url, the address that JupyterLab prints for a remote browser would not open the notebook.
    opening = f"--LabApp.default_url=/lab/tree/{first.name}"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", opening, *context.args])
