"""A page of memory that the kernel and all ranks share.

It lets them agree on the last step, and shows where each rank is, without a message in the step.
"""

import fcntl
import mmap
import os
import tempfile
from typing import BinaryIO, NamedTuple

MAX_RANKS = 64
PHASES = ("start-up", "loading", "model factory", "wrapping", "report", "data", "forward", "backward",
          "sync", "clip", "optimizer", "rebuild", "evaluation", "call", "calibration", "idle")  # fmt: skip
_PHASE = {name: code for code, name in enumerate(PHASES)}

_STOP, _GRANTED = 0, 1
JOINS_AT_ONCE = 16
# Cells of a rank's row. Two slots for joins suffice: no rank gets two postings ahead of another.
_STEP, _IN_PHASE, _MOVES, _LAUNCHED, _BUCKETS, _PULSE, _JOINS = range(7)
_SLOT = 1 + 2 * JOINS_AT_ONCE
_ROW = _JOINS + 2 * _SLOT
_BYTES = 8 * _ROW * (1 + MAX_RANKS)


class Position(NamedTuple):
    """Sorts the rank that is furthest behind first."""

    moves: float
    launched: float
    step: int
    phase: str
    buckets: int


def nameless_file() -> BinaryIO:
    """Memory that is shared by its descriptor, and gone when the last process closes it."""
    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")


class Board:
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

    def row(self, rank: int) -> "Row":
        return Row(self._cells[_ROW * (1 + rank) : _ROW * (2 + rank)])

    def snapshot(self) -> bytes:
        """Changes whenever any rank makes progress."""
        return self._cells[_ROW:].tobytes()


class Row:
    """One rank's cells. Only that rank writes them."""

    def __init__(self, cells: "memoryview[float]") -> None:
        self._cells = cells

    @classmethod
    def private(cls) -> "Row":
        """For a rank that nobody watches."""
        return cls(memoryview(bytearray(8 * _ROW)).cast("d"))

    def begin_step(self, step: int) -> None:
        self._cells[_STEP] = step

    def enter(self, phase: str) -> None:
        cells = self._cells
        cells[_IN_PHASE] = _PHASE[phase]
        cells[_BUCKETS] = 0
        cells[_MOVES] += 1

    def launch(self) -> None:
        self._cells[_LAUNCHED] += 1

    def count_bucket(self) -> None:
        self._cells[_BUCKETS] += 1

    def pulse(self) -> None:
        """Show life during a wait that is meant to be long."""
        self._cells[_PULSE] += 1

    def position(self) -> Position:
        cells = self._cells
        phase = PHASES[int(cells[_IN_PHASE])]
        return Position(cells[_MOVES], cells[_LAUNCHED], int(cells[_STEP]), phase, int(cells[_BUCKETS]))

    def post_joins(self, serial: int, times: list[float]) -> None:
        """For each of its next few collectives, when this rank joined it and when the real backend finished it."""
        slot = _JOINS + _SLOT * (serial % 2)
        for cell, time in enumerate(times, slot + 1):
            self._cells[cell] = time
        self._cells[slot] = serial

    def joins(self, serial: int) -> list[float] | None:
        slot = _JOINS + _SLOT * (serial % 2)
        return list(self._cells[slot + 1 : slot + _SLOT]) if self._cells[slot] == serial else None
