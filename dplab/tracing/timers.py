"""Launching one collective and taking its times, for each backend."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from dplab.tracing.clocks import HostClock, Timestamp

Launch = Callable[[], Any]  # starts the real collective and returns its Work
Future = torch.futures.Future[Any]


class Collective:
    __slots__ = ("bucket", "end", "full", "kind", "nbytes", "overrun_s", "phase", "ready", "start")

    def __init__(self, kind: str, phase: int, nbytes: int, bucket: int, full: Timestamp, ready: Timestamp) -> None:
        self.kind = kind
        self.phase = phase
        self.nbytes = nbytes
        self.bucket = bucket  # -1 if it carries none
        self.full = full  # when its bucket was, if this is the bucket's first collective
        self.ready = ready
        self.start: float | None = None  # known only on an emulated link
        self.end: Timestamp = None
        self.overrun_s = 0.0

    def stamp_end(self, _: Future) -> None:
        self.end = time.perf_counter()

    def finish(self, done: Future) -> Any:
        self.stamp_end(done)
        return done.value()


def promise(device: torch.device) -> tuple[Callable[[Callable[[], Any]], None], Future]:
    """A future, and the function by which another thread completes it with the outcome of a call."""
    inner: Future = torch.futures.Future(devices=[device] if device.type == "cuda" else None)

    def fulfil(produce: Callable[[], Any]) -> None:
        try:
            inner.set_result(produce())
        except Exception as error:
            inner.set_exception(error)

    # An exception set on a Python future is only a value to C++; `then` makes it a real error.
    return fulfil, inner.then(lambda _: inner.value())


class Lane(Protocol):
    holds_the_host: tuple[str, ...]  # the kinds that `run` waits for
    at_once: int  # collectives. Their starts cannot be seen; `core.stamps` derives them from this.

    def run(self, collective: Collective, tensors: list[torch.Tensor], launch: Launch) -> Future:
        """Launch it; its `end` is set by the time the future is complete."""

    def watch(self, collective: Collective, launch: Launch, *, last: bool) -> Any:
        """The cheaper way for a bucket that DDP itself waits for: the backend's own Work, or None for `run`."""


class GlooLane:
    """gloo works on host threads of its own, so the host's clock ends the span, for CUDA tensors too.

    The collective is left to those threads: a queue of our own would change the step that it measures.
    """

    # gloo's works for these have no future, and finish only when someone waits for them.
    holds_the_host: tuple[str, ...] = ("reduce_scatter", "send", "recv")
    at_once = 2  # its threads

    def run(self, collective: Collective, tensors: list[torch.Tensor], launch: Launch) -> Future:
        work = launch()
        if collective.kind not in self.holds_the_host:
            return work.get_future().then(collective.finish)
        if work is not None:
            work.wait()
        collective.end = time.perf_counter()
        future: Future = torch.futures.Future()
        future.set_result(tensors)
        return future

    def watch(self, collective: Collective, launch: Launch, *, last: bool) -> Any:
        # The callback may come a moment after DDP has gone on, and the last bucket's end decides the exposed time.
        if last:
            return None
        work = launch()
        work.get_future().add_done_callback(collective.stamp_end)
        return work


class NcclLane:
    """A stream that does nothing but wait for collectives, so an event on it marks the end of each NCCL kernel.

    NCCL's own stream waits for the stream that launches, and `Work.wait` makes the current stream wait
    for NCCL's. Neither blocks the host.
    """

    holds_the_host: tuple[str, ...] = ()
    at_once = 1

    def __init__(self, clock: HostClock, device: torch.device) -> None:
        self._clock = clock
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def run(self, collective: Collective, tensors: list[torch.Tensor], launch: Launch) -> Future:
        self._stream.wait_event(collective.ready)
        with torch.cuda.stream(self._stream):
            if (work := launch()) is not None:  # None: a blocking call, run on this very stream
                work.wait()
            collective.end = self._clock.mark()
            # With `devices`, and inside this block, the future makes its consumer's stream wait for the
            # lane. Without either, the optimizer could read gradients that are not yet reduced.
            future: Future = torch.futures.Future(devices=[self._device])
            future.set_result(tensors)
        return future

    def watch(self, collective: Collective, launch: Launch, *, last: bool) -> Any:
        work, outer = launch(), torch.accelerator.current_stream(self._device.index)
        torch.cuda.set_stream(self._stream)  # `with torch.cuda.stream` would double this method's cost
        try:
            work.wait()
            collective.end = self._clock.mark()
        finally:
            torch.cuda.set_stream(outer)  # type: ignore[arg-type]
        return work
