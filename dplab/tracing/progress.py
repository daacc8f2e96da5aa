"""Where a rank is, in memory that the controller can read even when the rank hangs."""

from typing import NamedTuple

PHASES = ("start-up", "connecting", "loading", "model factory", "wrapping", "report", "data", "forward", "backward",
          "sync", "clip", "optimizer", "rebuild", "evaluation", "call", "calibration", "idle")  # fmt: skip
_PHASE = {name: code for code, name in enumerate(PHASES)}

JOINS_AT_ONCE = 16
# Cells of a rank's row. Two slots for joins suffice: no rank gets two postings ahead of another.
_STEP, _IN_PHASE, _MOVES, _LAUNCHED, _BUCKETS, _PULSE, _TRACED, _JOINS = range(8)
_SLOT = 1 + 2 * JOINS_AT_ONCE
CELLS = _JOINS + 2 * _SLOT


class Position(NamedTuple):
    """Sorts the rank that is furthest behind first."""

    moves: float
    launched: float
    step: int
    phase: str
    buckets: int
    traced: bool  # else its buckets are not counted


class RankProgress:
    """One rank's cells. Only that rank writes them."""

    def __init__(self, cells: memoryview[float]) -> None:
        self._cells = cells

    @classmethod
    def private(cls) -> RankProgress:
        """For a rank that nobody watches."""
        return cls(memoryview(bytearray(8 * CELLS)).cast("d"))

    def begin_step(self, step: int, *, traced: bool) -> None:
        self._cells[_STEP], self._cells[_TRACED] = step, traced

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
        return Position(
            cells[_MOVES], cells[_LAUNCHED], int(cells[_STEP]), phase, int(cells[_BUCKETS]), bool(cells[_TRACED])
        )

    def post_joins(self, serial: int, times: list[float]) -> None:
        """For each of its next few collectives, when this rank joined it and when the real backend finished it."""
        slot = _JOINS + _SLOT * (serial % 2)
        for cell, time in enumerate(times, slot + 1):
            self._cells[cell] = time
        self._cells[slot] = serial

    def joins(self, serial: int) -> list[float] | None:
        slot = _JOINS + _SLOT * (serial % 2)
        return list(self._cells[slot + 1 : slot + _SLOT]) if self._cells[slot] == serial else None
