"""Predictions from one run, for every position of the bucket-size slider."""

import math
from collections.abc import Iterator
from functools import cached_property

from dplab.config.settings import Settings
from dplab.search.bucket_search import cap_range
from dplab.simulation.simulator import Predictor
from dplab.timeline.timeline import Timeline
from dplab.units import MIB
from dplab.view.charts.gantt import Panel
from dplab.view.dashboard import frames

NOTCH = 0.05  # from one position of the slider to the next, in powers of ten
AXIS_HEADROOM = 1.08


def notch_of(cap_mb: float) -> int:
    """widget.js rounds likewise."""
    return math.floor(math.log10(cap_mb) / NOTCH + 0.5)


def round_cap(cap_mb: float) -> float:
    return float(f"{cap_mb:.2g}")


def notches(whole_bytes: float, settings: Settings) -> range:
    """The last takes the whole model in one bucket."""
    smallest, largest = cap_range(whole_bytes / MIB, settings)
    return range(notch_of(smallest), math.ceil(math.log10(largest) / NOTCH) + 1)


def step_alone_ms(run: Timeline) -> float | None:
    """On one rank, predicted from the run itself."""
    try:
        return Forecasts(run, run.settings, run.world_size).alone_ms if run.world_size > 1 else None
    except ValueError:
        return None


class Forecasts:
    """Under `settings`, at any cap. A ValueError says why they cannot be predicted."""

    def __init__(self, basis: Timeline, settings: Settings, world_size: int) -> None:
        basis = basis.basis or basis
        self._predictor, self._world_size = Predictor(basis), world_size
        self._settings = settings
        own = self._predictor.like(settings)
        self.step_ms(settings)
        # A prediction for many ranks has their slowest's speed, and ranks that share a GPU have a part of its speed.
        unlike_one_rank = basis.facts.hardware.shared_gpu or (
            basis.facts.origin == "predicted" and basis.world_size > 1
        )
        self.alone_ms = None if unlike_one_rank else self._predictor.step_ms(own, 1)
        movable = settings.can_change_buckets and basis.facts.knows_each_gradient
        positions = notches(basis.facts.trained_bytes, settings) if movable else ()
        self.caps = {notch: round_cap(10 ** (notch * NOTCH)) for notch in positions}
        self.runs: dict[float, Timeline] = {}  # by cap, as far as `prepare` has come
        self.frames: dict[int, frames.Content] = {}  # by notch

    def step_ms(self, settings: Settings) -> float:
        return self._predictor.step_ms(self._predictor.like(settings), self._world_size)

    def timeline(self, settings: Settings) -> Timeline:
        known = self.runs.get(settings.bucket_cap_mb or -1)
        return known or self._predictor.timeline(self._predictor.like(settings), self._world_size)

    @cached_property
    def longest_ms(self) -> float:
        """Of the steps at the slider's two ends, which are its slowest."""
        caps = list(self.caps.values())
        ends = (self.timeline(self._settings.changed(bucket_cap_mb=cap)) for cap in caps[:1] + caps[-1:])
        return max((float(run.step_ms[0]) for run in ends), default=0.0)

    def prepare(self, pinned: Panel | None, axis_ms: float) -> Iterator[None]:
        """Fill `runs` and `frames`. It yields after each, so that its caller can answer the user meanwhile."""
        for notch, cap in self.caps.items():
            run = self.runs[cap] = self.timeline(self._settings.changed(bucket_cap_mb=cap))
            self.frames[notch] = frames.content(Panel(run, 0), pinned, axis_ms, self.alone_ms)
            yield

    @property
    def curve(self) -> dict[float, float]:
        """Step time by cap."""
        return {cap: float(run.step_ms[0]) for cap, run in self.runs.items()}
