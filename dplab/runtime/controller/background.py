"""The dashboard's training, in a background thread, under settings that may change at any moment."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from dplab.config.settings import Settings
from dplab.errors import Abandoned, WorkerError
from dplab.runtime.controller.collector import Collector
from dplab.runtime.controller.lab import Lab
from dplab.runtime.controller.supervisor import BACKGROUND, WorkerLease, pause_background_runners
from dplab.runtime.protocol import PickledObject
from dplab.search import tuner
from dplab.search.tuning import Tuning
from dplab.tracing.records import StepRecord
from dplab.units import format_number

WINDOW = 500
RECENT_STEPS = 24
_LOG_LINES = 200
_TRACE_EVERY = 4
_ENDLESS = 2**31 - 1
_PATIENCE_S = 3.0


@dataclass(frozen=True)
class Request:
    workload: str
    world_size: int
    settings: Settings
    pickled: PickledObject | str = field(default="", compare=False, repr=False)

    @cached_property
    def context(self) -> Request:
        """Everything but the bucket size."""
        return replace(self, settings=self.settings.changed(bucket_cap_mb=None))


class Entry(NamedTuple):
    """A finished step. It carries the request under which it ran, so it cannot be shown under another."""

    step: int  # counted through all changes of the request
    request: Request
    collector: Collector
    records: Sequence[StepRecord]  # by rank
    step_ms: float

    @property
    def traced(self) -> bool:
        return all(own.traced for own in self.records)


class BackgroundRunner:
    """Its thread runs only while it trains. `changed` is notified whenever there is something new to show."""

    def __init__(self, lab: Lab, request: Request, pause_after_s: float) -> None:
        self.lab = lab
        self.request = request
        self.history: deque[Entry] = deque(maxlen=WINDOW)
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.running = False
        self.status = "Paused."
        self.error: Exception | None = None
        self._failed_request = request
        self.tuning: Tuning | None = None
        self.changed = threading.Condition()
        self.on_change: Callable[[], None] = lambda: None
        # The stream has itself changed the request: to the tuner's answer, or back, for the given reason.
        self.on_request: Callable[[Request, str], None] = lambda request, refusal: None
        self.steps_in_context = 0  # since anything but the bucket size changed
        self._pause_after_s = pause_after_s
        self._touched_at = self._not_before = time.monotonic()
        self.is_tuning = False
        self._has_workers = False
        self._latest: Collector | None = None
        self._identity = object()
        self._thread: threading.Thread | None = None
        BACKGROUND.add(self)

    def run(self, *, tune: bool = False) -> None:
        pause_background_runners("another dashboard took the workers", but=self)
        with self.changed:
            self._touched_at = time.monotonic()
            if self.running and not tune:
                return
            self.running, self.error, self.is_tuning = True, None, tune
            self._interrupt(_PATIENCE_S)
            self._say("Starting…")
            if not self._thread:
                self._thread = threading.Thread(target=self._work, name="dplab-stream", daemon=True)
                self._thread.start()

    def want(self, request: Request, *, settle_s: float = 0.0) -> None:
        """Only the newest request runs, once no other has come for `settle_s`."""
        with self.changed:
            self._touched_at = time.monotonic()
            if request != self.request:
                self._interrupt(float("inf") if request.context == self.request.context else _PATIENCE_S)
                self._not_before = self._touched_at + settle_s
                self._switch_to(request)
            retry = self.error and request != self._failed_request
        if retry:  # the change may be the remedy
            self.run()

    def _switch_to(self, request: Request) -> None:
        if request.context != self.request.context:  # what was said of the old settings no longer holds
            self.tuning, self.steps_in_context = None, 0
            self.log.clear()
        self.request, self.is_tuning = request, False
        self._say("Measuring…" if self.running else self.status)

    def pause(self, status: str = "Paused.", patience_s: float = float("inf")) -> None:
        with self.changed:
            self._interrupt(patience_s)
            if self.running:
                self.running = self.is_tuning = False
                self._say(status)

    def release_workers(self, reason: str) -> None:
        self.pause(f"Paused: {reason}. Press Run to go on.", _PATIENCE_S)

    def close(self) -> None:
        self.pause("Closed.", _PATIENCE_S)

    def join(self) -> None:
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _interrupt(self, patience_s: float) -> None:
        if self._has_workers:
            self.lab.supervisor.pool.stop(patience_s)

    def _say(self, status: str) -> None:
        with self.changed:
            self.status = status
            self.changed.notify_all()
        self.on_change()

    def _work(self) -> None:
        while True:
            with self.changed:
                while self.running and (remaining := self._not_before - time.monotonic()) > 0:
                    self.changed.wait(remaining)
                if not self.running:
                    self._thread = None
                    return
                request = self.request
            try:
                self._use_workers(request)
            except Abandoned:
                pass
            except Exception as error:
                with self.changed:
                    self._failed(request, error)

    def _failed(self, request: Request, error: Exception) -> None:
        self._failed_request = request
        worked = self.history[-1].request if self.history and not self.is_tuning else request
        # Only the ranks could know that new settings fail, and only the tuner that it has nothing to go by.
        if (isinstance(error, WorkerError) and worked != request) or (self.is_tuning and isinstance(error, ValueError)):
            if request == self.request:
                self._switch_to(worked)
                self.on_request(worked, str(error))
            return
        self.running, self.is_tuning, self.error = False, False, error
        remedy = "Press Run to try again."
        if not isinstance(request.pickled, str):
            remedy += " If you change the workload's code, rerun the dashboard's cell: it keeps the old code."
        self._say(f"Stopped by an error. {remedy}")

    def _use_workers(self, request: Request) -> None:
        supervisor = self.lab.supervisor
        supervisor.resize(request.world_size)
        with supervisor.lease(partial(self._print, request), progress=False) as lease:
            with self.changed:
                if not self.running or request != self.request:
                    return
                self._has_workers, tune = True, self.is_tuning
            try:
                (self._tune if tune else self._train)(lease, request)
            finally:
                with self.changed:
                    self._has_workers = False

    def _train(self, lease: WorkerLease, request: Request) -> None:
        # A new bucket size only wraps the same model again, unless someone else has built one since.
        settings = request.settings
        builder = (self._identity, request.context if settings.can_change_buckets else object())
        if builder != lease.supervisor.builder:
            self._say("Building the model…")
            self._latest = None
            lease.build(request.pickled, settings, builder)
        endless = {
            "steps": _ENDLESS,
            "warmup": settings.settling_steps,
            "trace_every": settings.trace_every or _TRACE_EVERY,
        }
        collector = lease.collector(settings.changed(**endless), RECENT_STEPS)

        def on_step() -> None:
            self._latest, records = collector, collector.steps[-1]
            step_ms = 1e3 * sum(own.seconds for own in records) / len(records)
            with self.changed:
                self.history.append(Entry(records[0].step, request, collector, records, step_ms))
                self.steps_in_context += request.context == self.request.context
                if time.monotonic() - self._touched_at > self._pause_after_s:
                    minutes = format_number(self._pause_after_s / 60)
                    self.pause(f"Paused after {minutes} min without a touch, to free the hardware. Press Run to go on.")
                self._say("Running." if self.running and request == self.request else self.status)

        first_step = self.history[-1].step + 1 if self.history else 0
        lease.train(collector, on_step, after=self._latest, eager=True, first_step=first_step)

    def _tune(self, lease: WorkerLease, request: Request) -> None:
        self._say("Tuning: profiling…")
        task = tuner.Task(request.settings, frozenset(request.context.settings.training_kwargs()))
        tuning = tuner.tune(
            lease, request.pickled, task, lambda doing, runs: self._say(f"Tuning: {doing}, run {runs}…")
        )
        with self.changed:
            if request == self.request:
                self._switch_to(replace(request, settings=tuning.best.settings))
                self.tuning = tuning  # afterwards, since other settings clear it
                self.on_request(self.request, "")

    def _print(self, request: Request, line: str) -> None:
        with self.changed:
            if request.context == self.request.context:
                self.log.append(line)
        self.on_change()
