"""The change in wall time for the same work, and its interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dplab.timeline.metrics import Floats
from dplab.timeline.significance import (
    Noise,
    neighbours_correlation,
    shared_noise,
    spread_of_stretches,
    welch_half_width,
)
from dplab.timeline.throughput.interruptions import Interruptions, charge
from dplab.timeline.throughput.pace import RECURRING, Pace
from dplab.timeline.throughput.stalls import own_stalls

_WORTH_SAYING = 0.005  # of a run's time
_VISIBLY_UNEVEN = 0.02


class Change(NamedTuple):
    """0.1 is 10% more. What is unknown is NaN."""

    share: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def inverse(self) -> Change:
        """From time to throughput, or back."""
        return Change(*(1 / (1 + own) - 1 for own in (self.share, self.high, self.low)))


class Estimate(NamedTuple):
    time: Change
    evened: list[str]  # the kinds of interruption that were charged by their period, not by their number
    doubtful: list[str]  # those that the runs hold too few of, which widens the interval
    uneven: int | None  # the run whose steps vary far more than the other's


def estimate_change(before: Pace, after: Pace, unit: str) -> Estimate:
    paces = before, after
    kinds = {kind: [Interruptions(own.paused_ms[kind]) for own in paces] for kind in RECURRING}
    kinds["stall"], single_ms = own_stalls(before.step_ms, after.step_ms)
    step_ms = [pace.step_ms - own.by_step_ms for pace, own in zip(paces, kinds["stall"], strict=True)]
    ordinary = [own - single for own, single in zip(step_ms, single_ms, strict=True)]
    charges = {kind: charge(*own, on_purpose=kind in RECURRING) for kind, own in kinds.items()}
    likely_ms = np.array([own.mean() for own in step_ms]) + sum(own.likely_ms for own in charges.values())
    work = np.array([own.work[unit].mean() for own in paces])

    def log_ratio(mean_ms: Floats) -> float:
        return float(np.diff(np.log(mean_ms / work))[0])

    centre = log_ratio(likely_ms)
    doubts = {kind: log_ratio(likely_ms - own.likely_ms + own.possible_ms) - centre for kind, own in charges.items()}
    evened = {
        kind: log_ratio(likely_ms - charges[kind].likely_ms + [own.by_step_ms.mean() for own in pair]) - centre
        for kind, pair in kinds.items()
    }

    noises, uneven = _step_noises(paces, ordinary, unit)
    for pair in kinds.values():
        first, second = (own.noise(pace.wall_ms.sum()) for own, pace in zip(pair, paces, strict=True))
        noises += [shared_noise(first, second), shared_noise(second, first)]
    half = welch_half_width(noises)
    low = centre - half + sum(min(own, 0) for own in doubts.values())
    high = centre + half + sum(max(own, 0) for own in doubts.values())
    return Estimate(
        Change(*map(math.expm1, (centre, low, high))),
        evened=[kind for kind, shift in evened.items() if abs(shift) > _WORTH_SAYING],
        doubtful=[kind for kind, shift in doubts.items() if abs(shift) > _WORTH_SAYING],
        uneven=uneven,
    )


def _step_noises(paces: Sequence[Pace], ordinary_ms: list[Floats], unit: str) -> tuple[list[Noise], int | None]:
    """What both runs share of their steps' variation, and the run that has far more, if one has."""
    # A step that had more work is not slower for taking longer.
    excesses = [
        own / own.mean() - pace.work[unit] / pace.work[unit].mean()
        for own, pace in zip(ordinary_ms, paces, strict=True)
    ]
    correlation = min(map(neighbours_correlation, excesses))
    seen = [
        Noise(*spread_of_stretches(excess, correlation), share=own.sum() / pace.wall_ms.sum())
        for excess, own, pace in zip(excesses, ordinary_ms, paces, strict=True)
    ]
    stretch = [len(own) / noise.pieces for own, noise in zip(ordinary_ms, seen, strict=True)]
    shared = [shared_noise(seen[own], seen[1 - own], stretch[1 - own] / stretch[own]) for own in (0, 1)]
    return shared, next((own for own in (0, 1) if seen[own].spread > 2 * shared[own].spread + _VISIBLY_UNEVEN), None)
