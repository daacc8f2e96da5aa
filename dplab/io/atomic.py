"""Writing a file without ever leaving half of one, or replacing an input."""

import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path


def check_writable(path: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> Path:
    """Raise what writing would, before any work is spent on the content. Returns the file's real path."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise ValueError(f"{path} is a folder; pass the name of a file.")
    if target.exists() and any(own.exists() and own.samefile(target) for own in inputs):
        raise ValueError(f"{path} is an input, which would be lost; write to another file.")
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        raise ValueError(
            f"Cannot write {path}: {folder} is not a folder that you may write to; choose another."
        ) from None
    return target


def write_atomically(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    target = check_writable(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".dplab-{secrets.token_hex(6)}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
