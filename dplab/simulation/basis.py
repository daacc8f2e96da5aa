"""All that predictions take from one run or estimate."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from dplab.config.settings import Settings
from dplab.simulation.network import Network
from dplab.simulation.profile import Profile, gradient_bytes
from dplab.simulation.scheduler import Scheduler
from dplab.simulation.schedules.base import schedule_of
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.metrics import Floats

if TYPE_CHECKING:
    from dplab.simulation.shapes.profiler import ShapeProfiler


def expected_maximum(count: int) -> float:
    """Of `count` standard normal values, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def simulated(profile: Profile, settings: Settings, network: Network) -> Scheduler:
    schedule_of(profile, settings, network.world_size).step(rank := Scheduler(network))
    return rank


@dataclass(kw_only=True)
class Basis:
    """Times are those of the rank that is slowest in each step."""

    facts: RunMetadata
    profile: Profile
    network: Network
    step_ms: float | None = None  # as measured; likewise the peak, which is NaN if it was not
    peak_bytes: float | None = None
    tail_error_ms: float = 0.0  # how much later than `network` says the last all-reduce ended
    # For each rank of the run, how much less it spends on data, forward and backward than the slowest does.
    leads_ms: Floats = field(default_factory=lambda: np.zeros((1, 3)))
    jitter_ms: float = 0.0  # standard deviation of a rank's micro-batch from step to step
    spread: float = 0.0  # of the ranks' lasting speeds, as a share
    assumptions: tuple[str, ...] = ()
    make_profiler: Callable[[], ShapeProfiler] | None = None  # where the workload is at hand
    _profiles: dict[Any, Profile] = field(default_factory=dict)

    @cached_property
    def profiler(self) -> ShapeProfiler:
        assert self.make_profiler
        return self.make_profiler()

    def slowest_of(self, world_size: int) -> float:
        """How many times longer than in the run the slowest rank takes, for its lasting speed."""
        if not self.spread:
            return 1.0
        return (1 + self.spread * expected_maximum(world_size)) / (
            1 + self.spread * expected_maximum(self.network.world_size)
        )

    def is_resized(self, settings: Settings) -> bool:
        return settings.batch_size not in (None, self.profile.samples)

    def needs_shapes(self, settings: Settings) -> bool:
        def operators(own: Settings) -> tuple[Any, ...]:
            return own.half, own.activation_checkpointing, own.blocks

        return operators(settings) != operators(self.facts.settings)

    def _key(self, settings: Settings) -> tuple[Any, ...]:
        return settings.compute._replace(batch_size=settings.batch_size or self.profile.samples)

    def profile_for(self, settings: Settings) -> Profile:
        if (key := self._key(settings)) not in self._profiles:
            if key == self._key(self.facts.settings):
                self._profiles[key] = self._with_measured_peak(self.profile, self.profile)
            else:
                self._profiles[key] = self._from_shapes(settings) if self.make_profiler else self._adapted(settings)
        return self._profiles[key]

    def _with_measured_peak(self, profile: Profile, own: Profile) -> Profile:
        """What the run's peak has beyond `own`, the same count for the run itself, is taken to be always there."""
        if self.peak_bytes is None or np.isnan(self.peak_bytes):
            return profile
        unknown = self.peak_bytes - simulated(own, self.facts.settings, self.network).peak
        return replace(profile, other_bytes=profile.other_bytes + max(unknown, 0.0))

    def _adapted(self, settings: Settings) -> Profile:
        """Without the shapes: for another batch, and between autocast and param_dtype of one precision."""
        own = self.profile_for(self.facts.settings)
        factor = (settings.batch_size or own.samples or 1) / (own.samples or 1)
        nbytes = gradient_bytes(own.parameters, own.backward.gradients, settings.param_dtype)
        return replace(
            own,
            forward=own.forward.scaled(factor, factor),
            backward=replace(own.backward.scaled(factor, factor), gradient_bytes=nbytes, peaks=nbytes),
            data_ms=own.data_ms * factor,
            samples=round(own.samples * factor),
            tokens=round(own.tokens * factor),
            lookups_scale=factor,
        )

    def _from_shapes(self, settings: Settings) -> Profile:
        """Each phase is as much faster or slower than its shapes say as it is in the run."""
        own = self.profile
        counted, new = self.profiler.profile(self.facts.settings), self.profiler.profile(settings)
        backward_ms = max(
            own.backward_ms - own.paid_copies * own.trained_bytes * own.copy_ms_per_byte, own.backward_ms / 2
        )
        scaled = new.scaled(
            own.forward_ms / counted.forward_ms, backward_ms / counted.backward_ms, own.update.ms / counted.update.ms
        )
        same = {name: getattr(own, name) for name in ("copy_ms_per_byte", "between_ms", "buffer_bytes")}
        if self.step_ms is not None and own.lookups:  # a run has seen the real indices
            same |= {"lookups": own.lookups, "lookups_scale": new.samples / max(counted.samples, 1)}
        data_ms, ms_at_peak = own.data_ms * new.samples / max(counted.samples, 1), new.ms_at_peak * bool(own.ms_at_peak)
        return self._with_measured_peak(replace(scaled, data_ms=data_ms, ms_at_peak=ms_at_peak, **same), counted)
