"""Checkpoints, evaluations and long stalls: how often they come, apart from how long they take.

Where a run starts and ends decides whether it holds two of them or three. That is no property of the job.
"""

import math
from typing import NamedTuple

import numpy as np

from dplab.timeline.metrics import Floats
from dplab.timeline.significance import Noise

SLACK = 1.25  # a schedule by the clock does not keep to a number of steps


class Interruptions(NamedTuple):
    """Those of one kind in one run."""

    by_step_ms: Floats

    @property
    def steps(self) -> int:
        return len(self.by_step_ms)

    @property
    def lengths_ms(self) -> Floats:
        return self.by_step_ms[self.by_step_ms > 0]

    @property
    def number(self) -> int:
        return len(self.lengths_ms)

    @property
    def period(self) -> float | None:
        """In steps, if they keep to one."""
        gaps = np.diff(np.flatnonzero(self.by_step_ms))
        return float(gaps.mean()) if len(gaps) and self.fits(int(gaps.min())) else None

    def fits(self, period: float) -> bool:
        """Whether no stretch without one is too long for that period."""
        edges = [-1, *np.flatnonzero(self.by_step_ms), self.steps]
        return bool(np.diff(edges).max() <= SLACK * period + 1)

    def noise(self, run_ms: float) -> Noise:
        lengths = self.lengths_ms
        spread = lengths.std(ddof=1) / lengths.mean() if len(lengths) > 1 else 0.0
        return Noise(float(spread), len(lengths), float(lengths.sum() / run_ms))


class Charge(NamedTuple):
    """The ms that one kind adds to a step of each of two runs, and another reading that the runs do not rule out."""

    likely_ms: Floats
    possible_ms: Floats


def charge(first: Interruptions, second: Interruptions, *, on_purpose: bool) -> Charge:
    """What is done `on_purpose` has some schedule, even if the runs are too short to show it. A stall need not."""
    both = first, second
    counts, steps = np.array([own.number for own in both]), np.array([own.steps for own in both])
    measured = np.array([own.by_step_ms.mean() for own in both])
    if not counts.any():
        return Charge(measured, measured)
    lengths = np.array([(own if own.number else other).lengths_ms.mean() for own, other in (both, both[::-1])])
    periods = np.array([_period(first, second), _period(second, first)])
    if not np.isnan(periods).any():
        # Scaled to the number that both runs hold together, so that runs of equal counts keep the clock's figure.
        evened = lengths / periods * counts.sum() / (steps / periods).sum()
        return Charge(evened, evened if counts.min() >= (1 if on_purpose else 2) else measured)
    rate = counts.sum() / steps.sum()
    may_be_alike = on_purpose and np.isnan(periods).all() and abs(counts[0] - rate * steps[0]) < 1
    return Charge(measured, lengths * rate if may_be_alike else measured)


def _period(own: Interruptions, other: Interruptions) -> float:
    """A run that holds too few to show its period is taken to have the other's, unless it shows otherwise."""
    borrowed = other.period if own.number < 2 else None
    return own.period or (borrowed if borrowed and own.fits(borrowed) else math.nan)
