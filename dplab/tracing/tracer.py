"""The instrument: it marks the phases and collectives of each step, and reads the marks afterwards."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.tracing.clocks import HostClock, Timestamp
from dplab.tracing.fingerprints import Sample, checksum
from dplab.tracing.progress import RankProgress
from dplab.tracing.records import StepRecord
from dplab.tracing.timers import Collective, Future, Lane, Launch
from dplab.tracing.torch_private import drop_unused_hook

# A mark for every gradient costs too much for every step, so only one step in this many takes them.
GRADIENT_SAMPLING = 8


@dataclass(slots=True)
class _Step:
    number: int
    provisional: bool
    phases: list[tuple[str, Timestamp]]
    collectives: list[Collective] = field(default_factory=list)
    blocked: list[tuple[Timestamp, Timestamp]] = field(default_factory=list)
    gradients: list[Timestamp] | None = None
    losses: list[Tensor] = field(default_factory=list)
    batch: list[Sample] = field(default_factory=list)
    weights: list[Sample] = field(default_factory=list)
    norms: Tensor | None = None
    samples: int = 0
    peak_bytes: int = 0


class ReadyBucket(NamedTuple):
    """A bucket that is full."""

    bucket: int
    full: Timestamp


class Observer:
    """Looks at a step's tensors as it goes."""

    def on_phase(self, phase: str) -> None:
        """Just before it begins."""

    def on_bucket(self, bucket: Tensor) -> None:
        """Just before it is sent."""


class _ActiveBucket(threading.local):
    ticket: ReadyBucket | None = None
    started = False


class StepTracer:
    """Nothing here waits for the device inside a step. A step is read once the device has passed its end."""

    def __init__(self, clock: HostClock, lane: Lane, progress: RankProgress) -> None:
        self.clock = clock
        self.lane = lane
        self.in_step = False
        self.phase = "report"
        self.reduced_elements = 0  # of gradients, since the latest backward began
        self.observers: list[Observer] = []
        self._progress = progress
        self._buckets = self._elements_before = 0
        self._errand = _ActiveBucket()
        self._boundary: Timestamp = None
        self._unread: deque[_Step] = deque()
        self._read_at = 0.0

    def begin_step(self, number: int, *, provisional: bool = False) -> None:
        # A step starts where the last one ended, so that the time spent on reporting is not hidden.
        start = self.clock.mark() if self._boundary is None else self._boundary
        self._step = _Step(number, provisional, [("report", start)])
        self._progress.begin_step(number)
        self.in_step = True

    def enter(self, phase: str) -> None:
        for observer in self.observers:
            observer.on_phase(phase)
        self._step.phases.append((phase, self.clock.mark()))
        self._progress.enter(phase)
        self.phase = phase
        if phase == "backward":
            self._elements_before = self.reduced_elements or self._elements_before
            self.reduced_elements = self._buckets = 0

    def count(self, loss: Tensor | None, samples: int) -> None:
        if loss is not None:  # from a GPU it lands in pinned memory, valid once the step has ended there
            self._step.losses.append(loss.detach().to("cpu", non_blocking=True))
        self._step.samples += samples

    def note_batch(self, samples: list[Sample]) -> None:
        self._step.batch = samples

    def note_weights(self, samples: list[Sample]) -> None:
        self._step.weights = samples

    def note_norms(self, norms: Tensor) -> None:
        self._step.norms = norms.to("cpu", non_blocking=True)

    def mark_provisional(self) -> None:
        self._step.provisional = True

    def rename_phase(self, phase: str) -> None:
        self._step.phases[-1] = (phase, self._step.phases[-1][1])

    @property
    def phases(self) -> int:
        return len(self._step.phases)

    def end_step(self, peak_bytes: int) -> None:
        self.enter("report")
        self._step.peak_bytes = peak_bytes
        self._boundary = self._step.phases[-1][1]
        self._unread.append(self._step)
        self.in_step = False

    def restart(self) -> None:
        """Let the next step start when it begins, and not where the last one ended."""
        self._boundary = None

    def bucket_is_full(self, bucket: Tensor, kind: str = "all_reduce") -> ReadyBucket:
        self.reduced_elements += bucket.numel()
        self._buckets += 1
        self._progress.count_bucket()
        if kind != "reduce_scatter":  # whose tensor is the resulting gradient, and no buffer
            for observer in self.observers:
                observer.on_bucket(bucket)
        return ReadyBucket(self._buckets - 1, self.clock.mark())

    @contextmanager
    def carrying(self, ticket: ReadyBucket) -> Iterator[None]:
        """This thread's collectives belong to the ticket's bucket, and each ends before the next starts."""
        self._errand.ticket, self._errand.started = ticket, False
        yield
        self._errand.ticket = None

    def collective(
        self, kind: str, tensors: list[Tensor], nbytes: int, launch: Launch, *, gradients: bool = False
    ) -> "TimedWork":
        task = self._errand
        if carried := task.ticket:
            bucket, full, ready = carried.bucket, None if task.started else carried.full, self.clock.mark()
            task.started = True
        elif gradients and self.phase in ("backward", "sync"):
            bucket, full = self.bucket_is_full(tensors[0], kind)
            ready = full
        else:
            bucket, full, ready = -1, None, self.clock.mark()
        collective = self._launching(kind, nbytes, bucket, full, ready)
        with self.blocking(host=True) if kind in self.lane.holds_the_host else nullcontext():
            future = self.lane.run(collective, tensors, launch)
        if carried:
            future.wait()
        return TimedWork(future, self, launch)

    def reducer_bucket(self, tensors: list[Tensor], nbytes: int, launch: Launch) -> dist.Work:
        """A bucket of DDP's own reducer, which only takes the future. This is most of the instrument's cost."""
        bucket, full = self.bucket_is_full(tensors[0])
        collective = self._launching("all_reduce", nbytes, bucket, full, full)
        work = self.lane.watch(collective, launch, last=self.reduced_elements >= self._elements_before)
        return TimedWork(self.lane.run(collective, tensors, launch), self, launch) if work is None else work

    def _launching(self, kind: str, nbytes: int, bucket: int, full: Timestamp, ready: Timestamp) -> Collective:
        collective = Collective(kind, len(self._step.phases) - 1, nbytes, bucket, full, ready)
        self._step.collectives.append(collective)
        self._progress.launch()
        return collective

    @contextmanager
    def blocking(self, *, host: bool = False) -> Iterator[None]:
        """Around a wait for a collective. A rank is blocked if its compute stream waits, or the `host` behind it."""
        if not self.in_step or self._errand.ticket or not (host or self.clock.on_compute_stream()):
            yield
            return
        before = self.clock.mark(self.clock.compute_stream)
        yield
        self._step.blocked.append((before, self.clock.mark(self.clock.compute_stream)))

    @contextmanager
    def marking_gradients(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Mark each gradient in this step. Unlike hooks on autograd's nodes, a tensor's can be removed whole."""
        marks: list[Timestamp] = [None] * len(parameters)
        self._step.gradients = marks

        def on_gradient(index: int, *_: object) -> None:
            marks[index] = self.clock.mark()

        hooks = [own.register_hook(partial(on_gradient, i)) for i, own in enumerate(parameters)]
        try:
            yield
        finally:
            for hook, parameter in zip(hooks, parameters, strict=True):
                hook.remove()
                drop_unused_hook(parameter)

    def reading_is_due(self) -> bool:
        return time.perf_counter() - self._read_at >= self.clock.read_every_s

    def finished_steps(self, *, wait: bool = False) -> Iterator[StepRecord]:
        self._read_at = time.perf_counter()
        self.clock.align()
        while self._unread:
            step = self._unread[0]
            # A collective's end is marked on another stream, and a user's loop may leave one running.
            ends = [step.phases[-1][1], *(own.end for own in step.collectives if own.end is not None)]
            for end in ends if wait else ():
                self.clock.wait(end)
            if not all(map(self.clock.passed, ends)):
                return
            yield self._read(self._unread.popleft())

    def _read(self, step: _Step) -> StepRecord:
        used: dict[int, Timestamp] = {}

        def read(mark: Timestamp) -> float:
            used[id(mark)] = mark
            return self.clock.read(mark)

        def read_any(mark: Timestamp) -> float | None:
            return None if mark is None else read(mark)

        def ended(collective: Collective) -> float:
            # A stamp that is not there yet was at the latest due when its phase ended.
            return (
                self.clock.read(step.phases[collective.phase + 1][1])
                if collective.end is None
                else read(collective.end)
            )

        *phases, (last, boundary) = step.phases  # the next step still needs the boundary
        record = StepRecord(
            step=step.number,
            phases=[*((name, read(mark)) for name, mark in phases), (last, self.clock.read(boundary))],
            collectives=[
                (c.kind, c.phase, c.nbytes, c.bucket, read_any(c.full), read(c.ready), c.start, ended(c))
                for c in step.collectives
            ],
            blocked=[(read(before), read(after)) for before, after in step.blocked],
            gradients=step.gradients and [read_any(mark) for mark in step.gradients],
            loss=sum(loss.item() for loss in step.losses) / len(step.losses) if step.losses else torch.nan,
            samples=step.samples,
            peak_bytes=step.peak_bytes,
            provisional=step.provisional,
            overrun_s=sum(collective.overrun_s for collective in step.collectives),
            clock_error_s=self.clock.error_s,
            at_once=self.lane.at_once,
            norms=(torch.nan, torch.nan) if step.norms is None else tuple(step.norms.tolist()),
            batch_hash=checksum(step.batch),
            weights_hash=checksum(step.weights),
        )
        self.clock.release(list(used.values()))
        return record


class TimedWork(dist.Work):
    def __init__(self, future: Future, tracer: StepTracer, launch: Launch | None = None) -> None:
        super().__init__()
        self._future = future
        self._tracer = tracer
        # It holds the inputs. NCCL let go of them when the lane waited, which is before its caller has.
        self._launch = launch

    def get_future(self) -> Future:
        return self._future

    def is_completed(self) -> bool:
        return self._future.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        with self._tracer.blocking(host=not self._future.done()):
            self._future.wait()
        self._launch = None
        return True
