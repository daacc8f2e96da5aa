"""A Workload from the user's Python file."""

import runpy
import symtable
import sys
import traceback
from pathlib import Path

from dplab.config.workload import Workload


def workload_in(file: str, name: str) -> Workload:
    """It runs the file, but only one that binds `name`: a training script would train, and overwrite its outputs."""
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        names = symtable.symtable(Path(file).read_bytes(), file, "exec").get_identifiers()  # type: ignore[arg-type]
        found = runpy.run_path(file).get(name) if name in names else None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f"{file}, line {lines[-1]}," if lines else file
        raise ValueError(f"{where} could not be run: {type(error).__name__}: {error}") from None
    if not isinstance(found, Workload):
        raise ValueError(
            f"{file} has no dplab.Workload named {name!r}. Define one in a file that does not train when it is run, "
            "and pass FILE.py:NAME. For a whole script, use dplab record."
        )
    return found
