"""How many rows of an embedding a batch looks up."""

import math
from typing import NamedTuple, Self


class Lookups(NamedTuple):
    """In one micro-batch on one rank."""

    parameter: int
    distinct: float  # rows
    singles: float  # of those, the ones that are looked up only once
    dense: bool  # the table is also used in another way

    @classmethod
    def evenly_spread(cls, parameter: int, rows: int, count: int, *, dense: bool) -> Self:
        """The worst case, for when the indices are unknown."""
        untouched = math.exp(-count / rows)
        return cls(parameter, rows * (1 - untouched), count * untouched, dense)

    def distinct_in(self, batches: float, rows: int) -> float:
        """Among that many such batches.

        The singles are the rate at which new rows still appear (Good and Turing). The curve that has this slope is
        exact for evenly spread indices and for positions, and is Heaps' law for text.
        """
        if not 0 < self.distinct < rows:
            return self.distinct
        filled = -math.log1p(-self.distinct / rows)
        exponent = min(self.singles / ((rows - self.distinct) * filled), 1.0)
        return -rows * math.expm1(-filled * batches**exponent)
