"""A page of memory that the controller and all ranks share.

It lets them agree on the last step, and shows where each rank is, without a message in the step.
"""

import fcntl
import mmap
import os
import tempfile
from typing import BinaryIO

from dplab.tracing.progress import CELLS, RankProgress

MAX_RANKS = 64
_STOP, _GRANTED = 0, 1
_BYTES = 8 * CELLS * (1 + MAX_RANKS)


def nameless_file() -> BinaryIO:
    """Memory that is shared by its descriptor, and gone when the last process closes it."""
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")


class SharedState:
    def __init__(self, fd: int | None = None) -> None:
        self.file = nameless_file() if fd is None else os.fdopen(fd, "r+b", buffering=0)
        self.file.truncate(_BYTES)
        self._cells = memoryview(mmap.mmap(self.file.fileno(), _BYTES)).cast("d")

    def reset(self) -> None:
        self._cells.cast("B")[:] = bytes(_BYTES)

    def ask_to_stop(self) -> None:
        self._cells[_STOP] = 1

    def may_start(self, step: int) -> bool:
        """The first rank to reach a step decides for all whether it runs."""
        fcntl.lockf(self.file, fcntl.LOCK_EX)
        if not self._cells[_STOP]:
            self._cells[_GRANTED] = max(self._cells[_GRANTED], step + 1)
        granted = self._cells[_GRANTED] > step
        fcntl.lockf(self.file, fcntl.LOCK_UN)
        return granted

    def progress(self, rank: int) -> RankProgress:
        return RankProgress(self._cells[CELLS * (1 + rank) : CELLS * (2 + rank)])

    def snapshot(self) -> bytes:
        """Changes whenever any rank makes progress."""
        return self._cells[CELLS:].tobytes()
