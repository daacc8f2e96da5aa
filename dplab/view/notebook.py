"""What dplab needs of the notebook around it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display


class CellRun(NamedTuple):
    cell: str
    execution: int

    def repeats(self, earlier: CellRun | None) -> bool:
        return earlier is not None and earlier.cell == self.cell and earlier.execution != self.execution


def current_cell() -> CellRun | None:
    shell = get_ipython()
    if not shell or not hasattr(shell, "get_parent"):
        return None
    request = shell.get_parent()
    # JupyterLab names its cells; for other clients the code has to do.
    return CellRun(request["metadata"].get("cellId") or request["content"].get("code", ""), shell.execution_count)


def after_each_cell(callback: Callable[[object], None]) -> Callable[[], None]:
    """An exception from `callback` is shown as that cell's error. Returns the function that ends this."""
    if not (shell := get_ipython()):
        return lambda: None
    shell.events.register("post_run_cell", callback)
    return lambda: shell.events.unregister("post_run_cell", callback)


class _Line:
    """A file for tqdm that rewrites one line of the cell's output."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.handle: DisplayHandle | None = None

    def write(self, text: str) -> None:
        if not (text := text.strip()):
            return
        if self.handle:
            self.handle.update({"text/plain": text}, raw=True)
        else:
            self.handle = display({"text/plain": text}, raw=True, display_id=True)


@contextmanager
def progress_line() -> Iterator[_Line | None]:
    """None outside a notebook."""
    line = _Line()
    try:
        yield line if current_cell() else None
    finally:
        if line.handle:
            line.handle.update({"text/html": ""}, raw=True)
