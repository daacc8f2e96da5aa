"""Whether one arm is really faster than another."""

import math
from collections.abc import Sequence
from statistics import NormalDist, mean, stdev, variance
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_STRETCHES = 8
FEWEST_ROUNDS = 4


class Gain(NamedTuple):
    """The share of the baseline's step time that is saved, and its confidence interval."""

    share: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.share:+.1%} ({self.low:+.1%} to {self.high:+.1%})"


def paired_gain(baseline_ms: Sequence[float], arm_ms: Sequence[float], comparisons: int = 1) -> Gain:
    """Pairing by round cancels the machine's drift. The intervals of all `comparisons` hold together."""
    logs = [math.log(arm / baseline) for arm, baseline in zip(arm_ms, baseline_ms, strict=True)]
    quantile = student_t(1 - (1 - CONFIDENCE) / (2 * comparisons), len(logs) - 1)
    centre, half = mean(logs), quantile * stdev(logs) / math.sqrt(len(logs))
    return _gain(centre, half)


def unpaired_gain(before_ms: Sequence[float], after_ms: Sequence[float]) -> Gain:
    """From the steps of two separate runs, by Welch's interval.

    Neighbouring steps are alike, so each run counts as a few stretches, and each stretch as its median.
    """
    if (fewest := min(len(before_ms), len(after_ms))) < FEWEST_ROUNDS:
        raise ValueError(f"A run of {fewest} steps does not show its noise; compare runs of {FEWEST_ROUNDS} or more.")
    logs = [
        [math.log(np.median(stretch)) for stretch in np.array_split(times, min(len(times), _STRETCHES))]
        for times in (before_ms, after_ms)
    ]
    variances = [variance(own) / len(own) + 1e-18 for own in logs]
    freedom = sum(variances) ** 2 / sum(v**2 / (len(own) - 1) for v, own in zip(variances, logs, strict=True))
    half = student_t(1 - (1 - CONFIDENCE) / 2, round(freedom)) * math.sqrt(sum(variances))
    return _gain(mean(logs[1]) - mean(logs[0]), half)


def _gain(log_ratio: float, half_width: float) -> Gain:
    return Gain(*(1 - math.exp(log_ratio + offset) for offset in (0, half_width, -half_width)))


def student_t(probability: float, freedom: int) -> float:
    """The quantile, by its Cornish-Fisher series (Abramowitz and Stegun 26.7.5); within 1% from 3 degrees."""
    z = NormalDist().inv_cdf(probability)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
