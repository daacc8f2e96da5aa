"""Whether one arm is really faster than another. SciPy is imported when needed, since that takes a while."""

import math
from collections.abc import Iterable, Sequence
from statistics import mean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import fdtri, stdtrit

CONFIDENCE = 0.95
FEWEST_ROUNDS = 4
_STRETCHES = 8
_MOST_CORRELATED = 0.9
_UPPER = 1 - (1 - CONFIDENCE) / 2


class Gain(NamedTuple):
    """The share of the baseline's step time that is saved, and its confidence interval."""

    share: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.share:+.1%}" + f" ({self.low:+.1%} to {self.high:+.1%})" * (not math.isnan(self.low))


class Noise(NamedTuple):
    """Of one part of a run's time, as some pieces of it show."""

    spread: float  # the pieces' standard deviation over their mean
    pieces: int
    share: float  # of the run's time


def paired_gain(baseline_ms: Sequence[float], arm_ms: Sequence[float], comparisons: int = 1) -> Gain:
    """Pairing by round cancels the machine's drift. The intervals of all `comparisons` hold together."""
    logs = [math.log(arm / baseline) for arm, baseline in zip(arm_ms, baseline_ms, strict=True)]
    quantile = student_t(1 - (1 - CONFIDENCE) / (2 * comparisons), len(logs) - 1)
    centre, half = mean(logs), quantile * stdev(logs) / math.sqrt(len(logs))
    return Gain(*(1 - math.exp(centre + offset) for offset in (0, half, -half)))


def neighbours_correlation(series: NDArray[np.float64]) -> float:
    centred = series - series.mean()
    seen = centred[1:] @ centred[:-1] / (centred @ centred) if centred.any() else 0.0
    return float(np.clip(seen + (1 + 3 * seen) / len(series), 0, _MOST_CORRELATED))  # short series understate it


def spread_of_stretches(series: NDArray[np.float64], correlation: float) -> tuple[float, int]:
    """Neighbouring steps are alike, so a run counts as a few stretches: their means' deviation, and their number."""
    if (count := min(len(series), _STRETCHES)) < 2:
        return 0.0, count
    variance = np.var([own.mean() for own in np.array_split(series, count)], ddof=1)
    # Short stretches are alike too, which hides some of their variance: as much as in an AR(1) process.
    of_stretch, of_all = (_variance_of_mean(len(series) / parts, correlation) for parts in (count, 1))
    return math.sqrt(variance * (count - 1) * of_all / (of_stretch - of_all)), count


def _variance_of_mean(length: float, correlation: float) -> float:
    """Of that many successive terms of an AR(1) process with a variance of 1."""
    at_the_ends = 2 * correlation * (1 - correlation**length) / (length * (1 - correlation) ** 2)
    return ((1 + correlation) / (1 - correlation) - at_the_ends) / length


def welch_half_width(noises: Iterable[Noise]) -> float:
    """Of the interval for the logarithm of two runs' ratio, from the independent parts of both."""
    parts = [((own.spread * own.share) ** 2 / own.pieces, own.pieces - 1) for own in noises if own.pieces > 1]
    if (total := sum(variance for variance, _ in parts)) < 1e-24:
        return 0.0
    freedom = total**2 / sum(variance**2 / own for variance, own in parts)
    return student_t(_UPPER, freedom) * math.sqrt(total)


def shared_noise(own: Noise, other: Noise, shorter_by: float = 1.0) -> Noise:
    """`own`, up to the most that an F-test allows beside `other`. More than that is a difference between the runs.

    Pieces that are `shorter_by` some factor than the other's may vary that much more.
    """
    if min(own.pieces, other.pieces) < 2:
        return own
    most = other.spread * math.sqrt(fdtri(own.pieces - 1, other.pieces - 1, _UPPER) * max(shorter_by, 1.0))
    return own._replace(spread=min(own.spread, most))


def student_t(probability: float, freedom: float) -> float:
    return float(stdtrit(freedom, probability))
