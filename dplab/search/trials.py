"""The tuner's real runs: timing settings, and training under them to compare the weights."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dplab.config.settings import Settings
from dplab.config.strategies import DDP_OPTIONS
from dplab.errors import Abandoned, WorkerError
from dplab.timeline.metrics import Floats
from dplab.timeline.timeline import Timeline

if TYPE_CHECKING:
    from dplab.runtime.controller.supervisor import WorkerLease
    from dplab.runtime.protocol import PickledObject

_TRACED_IN_VISIT = 2
_VISIT_MS = 400.0
_VISITS_IN_BUDGET = 150
_FEWEST_STEPS, _MOST_STEPS = 2, 50
_STEPS_COMPARED = 4
_CHANGED_IN_PLACE = DDP_OPTIONS | {"batch_size", "accumulate", "no_sync", "fused_optimizer", "split_embeddings",
                                   "autocast", "compile", "gradient_dtype", "powersgd_rank"}  # fmt: skip
_PATIENCE_S = 0.5
_HANG_S, _HANG_STEPS = 60.0, 50
# Of the distance that training has moved the weights. Rounding gives a tenth of that, and a wrong gradient far more.
_TOLERANCE = {False: 1e-3, True: 3e-2}  # by whether it computes or sends in 16 bits


def _model_of(settings: Settings) -> dict[str, object]:
    """The settings that a rank cannot change on the model that it has."""
    return {name: own for name, own in settings.training_kwargs().items() if name not in _CHANGED_IN_PLACE}


class Failed(Exception):
    """Only these settings are lost; the workers are ready again."""


class WeightCheck(NamedTuple):
    largest: float  # difference from the default's weights; NaN if those do not move, or differ from run to run
    differ: bool


class Trials:
    def __init__(
        self,
        lease: WorkerLease,
        workload: PickledObject | str,
        default: Settings,
        budget_s: float | None,
        on_run: Callable[[], None],
    ) -> None:
        self.lease, self._workload, self.default, self._on_run = lease, workload, default, on_run
        self._started, self._budget_s = time.monotonic(), budget_s or math.inf
        self._visit_ms = min(_VISIT_MS, 1e3 * self._budget_s / _VISITS_IN_BUDGET)
        self._built: Settings | None = None
        self._references: dict[Settings, tuple[Floats, Floats]] = {}
        self.step_ms = math.inf  # under the default
        self.batch_size = 0

    @property
    def budget_used(self) -> float:
        return (time.monotonic() - self._started) / self._budget_s

    @contextmanager
    def bounded(self) -> Iterator[None]:
        """At the budget's end the run in progress is given up, which raises Abandoned."""
        timer = threading.Timer(
            min(self._budget_s, threading.TIMEOUT_MAX), lambda: self.lease.supervisor.pool.stop(_PATIENCE_S)
        )
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def work(self, settings: Settings) -> float:
        """Samples in a step, over those in the default's."""
        size = settings.batch_size / self.batch_size if settings.batch_size and self.batch_size else 1.0
        return size * settings.accumulate / self.default.accumulate

    def build(self, settings: Settings) -> None:
        if self.budget_used >= 1:
            raise Abandoned
        self._built = None
        self.lease.build(self._workload, settings)
        self._built = settings

    def run(self, settings: Settings, untraced_steps: int | None = None) -> Timeline:
        if not self._built or settings.spec.stage or _model_of(self._built) != _model_of(settings):
            self.build(settings)
        if self.step_ms < math.inf and not settings.compile:  # a candidate that hangs should not cost ten minutes
            patience_s = max(_HANG_S, _HANG_STEPS * self.step_ms * self.work(settings) / 1e3)
            settings = settings.changed(timeout_s=min(settings.timeout_s, patience_s))
        collector = self.lease.collector(settings)
        self.lease.train(collector, untraced_steps=untraced_steps)
        run = collector.timeline()
        if not run or len(run.step_numbers) < settings.steps or self.lease.supervisor.pool.is_stopping:
            raise Abandoned
        self._on_run()
        return run

    def visit(self, settings: Settings) -> Timeline:
        """Tracing costs more with more buckets, so the time is that of untraced steps wherever there can be any."""
        steps = min(max(round(self._visit_ms / (self.step_ms * self.work(settings))), _FEWEST_STEPS), _MOST_STEPS)
        all_traced = settings.needs_tracing or settings.trace_every
        traced = steps + 1 if all_traced else _TRACED_IN_VISIT if self.work(settings) <= 1 else 1
        with self._surviving(settings):
            return self.run(settings.changed(steps=traced, warmup=settings.settling_steps), steps * (not all_traced))

    def check_weights(self, settings: Settings) -> WeightCheck:
        """After a few steps from fresh weights."""
        default, regroups = self.default, settings.batch_size != self.default.batch_size
        if regroups:  # rounding to 16 bits would hide what that can change
            default, settings = (own.changed(autocast=None, gradient_dtype=None) for own in (default, settings))
        with self._surviving(settings):
            start, end = self._references[default] = self._references.get(default) or self._trained(default)
            differences = np.abs(self._trained(settings)[1] - end)
            tolerance = _TOLERANCE[bool(settings.half or settings.gradient_dtype)] * np.abs(end - start).sum()
            if differences.sum() < tolerance:
                return WeightCheck(float(differences.max()), differ=False)
            if np.abs(self._trained(default)[1] - end).sum() < tolerance / 2:
                return WeightCheck(float(differences.max()), differ=True)
        return WeightCheck(math.nan, differ=regroups)  # the rest is exact by design

    def _trained(self, settings: Settings) -> tuple[Floats, Floats]:
        self.build(settings)
        start = self.lease.inspect()[0].weights
        self.run(settings.changed(steps=1, warmup=_STEPS_COMPARED - 1, link=None), 0)
        return start, self.lease.inspect()[0].weights

    @contextmanager
    def _surviving(self, settings: Settings) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            if settings == self.default:
                raise
            self._built = None
            self.lease.replace_workers()
            cause = str(error).splitlines()[0]
            raise Failed("It ran out of memory." if "out of memory" in str(error) else cause) from None
