"""Progress bars, for terminals and notebooks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

lazy from dplab.view.notebook import progress_line


@contextmanager
def progress_bar(*, shown: bool = True, **options: Any) -> Iterator[tqdm[Any]]:
    """tqdm's own notebook bar is a widget, which once closed leaves "model not found" in a reloaded page."""
    place: Any = nullcontext()
    options["disable"] = None if shown else True  # None: only in a terminal
    if shown and "ipykernel" in sys.modules:
        place = progress_line()
    with place as line, tqdm(file=line, leave=False, **options) as bar:
        yield bar
