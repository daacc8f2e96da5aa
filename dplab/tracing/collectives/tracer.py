"""Timing the collectives of a step, and the waits for them."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.timeline.tables import ALL_RANKS
from dplab.tracing import torch_private
from dplab.tracing.clocks import Timestamp
from dplab.tracing.collectives import calls
from dplab.tracing.collectives.timers import Collective, CollectiveTimer, GlooTimer, NcclTimer
from dplab.tracing.patches import Call, Launch
from dplab.units import dtype_name

if TYPE_CHECKING:
    from dplab.tracing.tracer import OpenStep, StepTracer

_MOST_COLLECTIVES = 100_000  # in a step; more mean that it never ends
_ONE_CONNECTION = (
    "With CUDA_DEVICE_MAX_CONNECTIONS=1, timing a collective would keep it from overlapping compute, "
    "so those that run beside compute are not traced. Unset it to see them."
)
_AT_ONCE_S = 0.02
_LATE_WAITS = (
    "Some collectives, such as sends and receives, show their end only when they are waited for, and that came later. "
    "Communication and overlap are upper bounds."
)


class ReadyBucket(NamedTuple):
    number: int
    full: Timestamp


class Emulator(Protocol):
    def hold(
        self, collective: Collective, timer: CollectiveTimer, work: Any, tensors: list[Tensor], *, may_defer: bool
    ) -> Any:
        """The Work that ends when the emulated link would. With `may_defer`, its caller also waits for a later one."""


class _ThreadState(threading.local):
    bucket: ReadyBucket | None = None  # that this thread is reducing in several steps
    bucket_started = False
    inside = False  # a collective that is being timed, whose own calls are none


class _Launched(NamedTuple):
    step: OpenStep
    collective: Collective
    timer: CollectiveTimer
    tensors: list[Tensor]
    at_s: float
    synchronous: bool


class CollectiveTracer:
    """In a traced step it times all collectives, and in the others those that block the host."""

    def __init__(self, tracer: StepTracer, device: torch.device) -> None:
        self._tracer, self._clock = tracer, tracer.clock
        self.timers: dict[str, CollectiveTimer] = {"gloo": GlooTimer(tracer.clock)}
        if device.type == "cuda":
            self.timers["nccl"] = NcclTimer(tracer.clock, device)
        self.link: Emulator | None = None
        self.reduced_elements = 0  # of gradients, since the latest backward began
        self._buckets: dict[int, int] = {}  # how many are full, by their model's first
        self._bucketed: dict[int, int] = {}
        self._elements = 0
        self._one_connection = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        self._routes: dict[tuple[str, str], calls.Route] = {}
        self._uses_nccl = False  # whose waits leave the host free
        self._thread = _ThreadState()
        self._unfinished: dict[int, list[_Launched]] = {}  # those that only a wait can end, by what will be waited for
        self._coalescing: dict[str, list[_Launched]] = {}

    def number_buckets_of(self, *models: tuple[Sequence[Tensor], int]) -> None:
        """All-reduces that a model's parameters set off are buckets, numbered from the one given with it."""
        self._bucketed = {id(own): first for parameters, first in models for own in parameters}
        self._elements = sum(own.numel() for parameters, _ in models for own in parameters)

    def begin_backward(self) -> None:
        self.reduced_elements, self._buckets = 0, {}

    def end_step(self) -> None:
        self._unfinished.clear()

    def bucket_is_full(self, bucket: Tensor, kind: str = "all_reduce", first: int = 0) -> ReadyBucket:
        self.reduced_elements += bucket.numel()
        self._buckets[first] = full = self._buckets.get(first, 0) + 1
        self._tracer.progress.count_bucket()
        if kind != "reduce_scatter":  # whose tensor is the resulting gradient, and no buffer
            for observer in self._tracer.observers:
                observer.on_bucket(bucket)
        return ReadyBucket(first + full - 1, self._clock.mark())

    @contextmanager
    def carrying(self, bucket: ReadyBucket) -> Iterator[None]:
        """This thread's collectives belong to that bucket, and each ends before the next starts."""
        self._thread.bucket, self._thread.bucket_started = bucket, False
        try:
            yield
        finally:
            self._thread.bucket = None

    def on_call(self, call: Call, launch: Launch) -> Any:
        tracer, thread = self._tracer, self._thread
        tracer.captured_collective |= tracer.capturing
        launched = None if thread.inside or not tracer.in_step else tracer.guarded(self._begin, call)
        if not launched:
            return launch()
        thread.inside = True
        try:
            work = launch()  # if it raises, the collective never ran
        finally:
            thread.inside = False
        launched.step.collectives.append(launched.collective)
        work = tracer.guarded(self._launched, call, launched, work) or work
        if thread.bucket and work:
            work.wait()
        return work

    def _begin(self, call: Call) -> _Launched | None:
        tracer, kind = self._tracer, call.signature.kind
        step, tensors = tracer.step, calls.whole_of(call)
        device = calls.device_of(call, tensors)
        if (route := self._routes.get(key := (call.group.group_name, device.type))) is None:
            route = self._routes[key] = calls.route_of(call.group, device)
            self._uses_nccl |= route.backend == "nccl"
        synchronous = calls.is_synchronous(call) or kind == "barrier"
        if route.backend == "gloo":
            blocks_host = synchronous or (kind in ("send", "recv") and not call.from_cpp)
        else:
            blocks_host = kind == "barrier" or (synchronous and calls.carries_objects(tensors))
        if not (step.traced or blocks_host) or device.type == "meta" or len(step.collectives) > _MOST_COLLECTIVES:
            return None
        if not (timer := self.timers.get(route.backend)):
            tracer.cannot_see(f"Collectives over {route.backend} on {device.type} are not timed.")
            return None
        purpose = calls.purpose_of(call, tensors, tracer.phase in ("backward", "sync"), self._bucketed)
        collective = self._new_collective(kind, tensors, sum(map(torch_private.nbytes_of, tensors)), purpose.name)
        if purpose.first_bucket is not None and not self._thread.bucket:
            collective.bucket, collective.full = self.bucket_is_full(tensors[0], kind, purpose.first_bucket)
            collective.ready = collective.full
        one_queue = self._one_connection and route.backend == "nccl" and not self.link
        if one_queue and not (synchronous and self._clock.on_compute_stream()):
            tracer.cannot_see(_ONE_CONNECTION)
            return None
        collective.ready = timer.now(device) if collective.ready is None else collective.ready
        collective.group, collective.peer = route.group, calls.peer_of(call, route.group)
        collective.blocks_host, collective.at_once, collective.site = blocks_host, timer.at_once, purpose.site
        tracer.progress.launch()
        return _Launched(step, collective, timer, tensors, time.perf_counter(), synchronous)

    def _new_collective(self, kind: str, tensors: list[Tensor], nbytes: int, purpose: str) -> Collective:
        """It belongs to the bucket that this thread is reducing in several steps, if there is one."""
        thread, collective = self._thread, Collective(kind, None, nbytes, len(self._tracer.step.phases) - 1)
        collective.dtype, collective.purpose = dtype_name(tensors[0].dtype) if tensors else "", purpose
        if carried := thread.bucket:
            collective.bucket, collective.full = carried.number, None if thread.bucket_started else carried.full
            collective.purpose, thread.bucket_started = "gradients", True
        return collective

    def _launched(self, call: Call, launched: _Launched, work: Any) -> Any:
        """Returns a Work to take the real one's place, if any."""
        step, collective, timer, tensors, *_ = launched
        on_gloo = isinstance(timer, GlooTimer)
        if not on_gloo and (batch := self._coalescing.get(call.group.group_name)) is not None:
            batch.append(launched)  # NCCL launches it only with the rest
        elif work and not on_gloo and calls.is_uneven(call, tensors):
            self._end_at_wait(call, work, launched)
        elif self.link and _is_emulated(collective):
            may_defer = call.from_cpp and collective.bucket >= 0 and self.reduced_elements < self._elements
            return self.link.hold(collective, timer, work, tensors, may_defer=may_defer)
        elif (on_gloo and work and calls.is_synchronous(call)) or not timer.watch(collective, work):
            self._end_at_wait(call, work, launched)
        elif work is None and (on_gloo or self._clock.on_compute_stream()) and self._holds_compute():
            step.blocked.append((collective.ready, collective.end))
        return None

    def _end_at_wait(self, call: Call, work: Any, launched: _Launched) -> None:
        for awaited in calls.tensors_in(call.arguments[0]) if call.from_cpp else [work]:
            self._unfinished[_key(awaited)] = [launched._replace(tensors=[])]

    def on_coalesced(self, group: dist.ProcessGroup, start: bool, launch: Launch) -> Any:
        batch = self._coalescing.pop(group.group_name, [])
        work = launch()
        if start:
            self._coalescing[group.group_name] = []
        elif work is None:
            self._tracer.guarded(self._end_synchronous_batch, batch)
        elif batch:  # its future is missing or empty, depending on torch's version
            self._unfinished[_key(work)] = [own._replace(tensors=[]) for own in batch]
        return work

    def _end_synchronous_batch(self, batch: list[_Launched]) -> None:
        _end_now(batch)
        if batch and self._clock.on_compute_stream():
            batch[0].step.blocked.append((batch[0].collective.ready, batch[-1].collective.end))

    def on_wait(self, awaited: object, wait: Launch) -> Any:
        tracer = self._tracer
        if not tracer.in_step or self._thread.inside:
            return wait()
        unfinished = (tracer.guarded(self._take_unfinished, awaited) if self._unfinished else None) or []
        if not (unfinished or tracer.step.traced or self._clock.compute_stream is None):
            return wait()
        on_gloo = isinstance(unfinished[0].timer, GlooTimer) if unfinished else not self._uses_nccl
        try:
            return self.blocking(wait, host=on_gloo)
        finally:
            tracer.guarded(_end_now, unfinished)

    def _take_unfinished(self, awaited: object) -> list[_Launched]:
        unfinished = self._unfinished.pop(_key(awaited), [])
        if unfinished and time.perf_counter() - unfinished[-1].at_s > _AT_ONCE_S and not unfinished[-1].synchronous:
            self._tracer.blind_spots[_LATE_WAITS] = None
        return unfinished

    def on_stream_wait(self, stream: Any, wait: Launch) -> Any:
        tracer = self._tracer
        return (
            self.blocking(wait)
            if tracer.in_step and tracer.step.traced and stream == self._clock.compute_stream
            else wait()
        )

    def blocking(self, wait: Launch, *, host: bool = True) -> Any:
        """Wait for a collective. A rank is blocked if its compute stream waits, or the `host` behind it."""
        tracer = self._tracer
        before = tracer.guarded(self._mark_if_blocked, host) if tracer.in_step else None
        if before is None:
            return wait()
        step = tracer.step
        result = wait()
        if (after := tracer.guarded(self._clock.mark, self._clock.compute_stream)) is not None:
            step.blocked.append((before, after))
        return result

    def _mark_if_blocked(self, host: bool) -> Timestamp:
        blocked = self._holds_compute() and (host or self._clock.on_compute_stream())
        has_room = len(self._tracer.step.blocked) < _MOST_COLLECTIVES
        return self._clock.mark(self._clock.compute_stream) if blocked and has_room else None

    def _holds_compute(self) -> bool:
        """On a GPU, backward has a thread of its own."""
        own = threading.get_ident() == self._tracer.thread or torch_private.inside_autograd()
        return own and not self._thread.bucket

    def hop(self, kind: str, tensors: list[Tensor], backend: str, exchange: Launch) -> None:
        """One round of a ring or tree, in which all ranks send and receive at once, timed as one collective."""
        assert self._thread.bucket
        timer = self.timers[backend]
        collective = self._new_collective(kind, tensors, tensors[0].nbytes if tensors else 0, "gradients")
        collective.ready = self._clock.mark()
        self._tracer.step.collectives.append(collective)
        self._tracer.progress.launch()
        self._thread.inside = True
        try:
            exchange()
        finally:
            self._thread.inside = False
        if self.link:
            self.link.hold(collective, timer, None, tensors, may_defer=False).wait()
        else:
            timer.watch(collective, None)


def _is_emulated(collective: Collective) -> bool:
    """The emulator needs all ranks to take part. In a strategy's own groups they do, side by side."""
    on_all_ranks = collective.group == ALL_RANKS or collective.purpose in ("weights", "gradients")
    return on_all_ranks and collective.kind not in ("barrier", "send", "recv")


def _end_now(launched: list[_Launched]) -> None:
    for own in launched:
        own.timer.watch(own.collective, None)


def _key(awaited: object) -> int:
    return torch_private.storage_of(awaited)[0] if isinstance(awaited, Tensor) else id(awaited)
