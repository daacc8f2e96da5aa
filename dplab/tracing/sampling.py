"""Which steps are traced. It goes by the step's number alone, so ranks agree without talking."""

import zlib

_MS_FOR_A_STEP, _MS_FOR_A_COLLECTIVE = 0.3, 0.15
_STEPS_FOR_A_COLLECTIVE = 8  # between traced steps, which keeps their cost at about 20 µs a step


def tracing_cost_ms(collectives: int) -> float:
    """Roughly, what tracing adds to a step that the host limits."""
    return _MS_FOR_A_STEP + _MS_FOR_A_COLLECTIVE * collectives


def _scatter(*numbers: int) -> int:
    """So that traced steps never keep pace with periodic work, such as logging every tenth step."""
    return zlib.crc32(repr(numbers).encode()) >> 7


class Sampling:
    """All of the `first` steps, then one in `every`. With no `every`, ever fewer, the more collectives a step has."""

    def __init__(self, first: int, every: int | None) -> None:
        self._first, self._every = first, every
        self._chosen = self._until = 0
        self.collectives = 0  # in a traced step

    def is_traced(self, step: int) -> bool:
        if step < self._first:
            return True
        if step >= self._until:
            self._choose(step)
        return step == self._chosen

    def _choose(self, step: int) -> None:
        if every := self._every:
            self._until = (step // every + 1) * every
            self._chosen = self._until - 1 - _scatter(self._until) % every
            return
        halvings = 2 if self.collectives <= 8 else 1 if self.collectives <= 32 else 0  # of each doubling of the run
        most = (_STEPS_FOR_A_COLLECTIVE * (self.collectives + 4)).bit_length()
        level = min(max(step.bit_length() - 1 - halvings, 0), most)
        block = step >> level
        self._until = (block + 1) << level
        # A block's choice is that of one of its halves, so a rank that traces fewer steps traces some of the same.
        for size in range(level, 0, -1):
            block = 2 * block + _scatter(size, block) % 2
        self._chosen = block
