"""Taking times on the host and on a GPU, behind one interface."""

import time
from typing import Any, NamedTuple

import torch

# Seconds on the host's monotonic clock, or a CUDA event that will know its time once the GPU passes it.
Timestamp = Any

_REALIGN_AFTER_S = 1.0
_ALIGNMENT_TRIES = 5
_ASSUMED_DRIFT = 50e-6  # seconds a second between the GPU's clock and the host's


class HostClock:
    """The monotonic clock, which all processes of one host share."""

    error_s = 0.0
    read_every_s = 0.0
    compute_stream: Any = None

    def mark(self, stream: Any = None) -> Timestamp:
        """By default on the current stream."""
        return time.perf_counter()

    def passed(self, mark: Timestamp) -> bool:
        return True

    def wait(self, mark: Timestamp) -> None:
        """Block the calling thread until the device has passed `mark`."""

    def read(self, mark: Timestamp) -> float:
        return float(mark)

    def release(self, marks: list[Timestamp]) -> None:
        """Hand back marks that will not be read again."""

    def align(self) -> None:
        """Tie the device's clock to the host's again, if that is due. Call it between steps."""

    def on_compute_stream(self) -> bool:
        return True


class _Anchor(NamedTuple):
    event: Any
    host_s: float
    error_s: float


class CudaClock(HostClock):
    """Pooled CUDA events, read as host times.

    Events of different GPUs cannot be subtracted, and `elapsed_time` is a float32 that loses precision
    with distance. So every event is read against a recent anchor whose host time is known.
    """

    # A GPU's step may be as short as its launches, and reading several at once costs the host far less.
    read_every_s = 0.1

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[Any] = []
        self.compute_stream = torch.cuda.current_stream(device)
        # Nothing else runs on this stream, so an anchor does not wait for the step's kernels.
        self._idle_stream = torch.cuda.Stream(device, priority=-1)
        self._anchor = self._best_anchor()
        self._aligned_at = time.perf_counter()
        self.error_s = self._anchor.error_s

    def mark(self, stream: Any = None) -> Timestamp:
        try:
            event = self._free.pop()
        except IndexError:
            event = torch.Event(self._device, enable_timing=True)  # it takes torch.accelerator's cheaper streams
        event.record(stream or torch.accelerator.current_stream(self._device.index))
        return event

    def passed(self, mark: Timestamp) -> bool:
        return isinstance(mark, float) or bool(mark.query())

    def wait(self, mark: Timestamp) -> None:
        if not isinstance(mark, float):
            mark.synchronize()

    def read(self, mark: Timestamp) -> float:
        if isinstance(mark, float):
            return mark
        anchor = self._anchor
        return anchor.host_s + float(anchor.event.elapsed_time(mark)) / 1e3

    def release(self, marks: list[Timestamp]) -> None:
        self._free += [mark for mark in marks if not isinstance(mark, float)]

    def align(self) -> None:
        now = time.perf_counter()
        if now - self._aligned_at < _REALIGN_AFTER_S:
            return
        self._aligned_at = now
        self.error_s = self._anchor.error_s + (now - self._anchor.host_s) * _ASSUMED_DRIFT
        # A busy or shared GPU may answer late; the old anchor is then the better one.
        fresh = self._try_anchor(patience_s=min(2 * self.error_s, 1e-3))
        if fresh and fresh.error_s <= self.error_s:
            self._anchor, self.error_s = fresh, fresh.error_s

    def on_compute_stream(self) -> bool:
        return bool(torch.cuda.current_stream(self._device) == self.compute_stream)

    def _best_anchor(self) -> _Anchor:
        tries = [self._try_anchor(patience_s=float("inf")) for _ in range(_ALIGNMENT_TRIES)]
        return min(filter(None, tries), key=lambda anchor: anchor.error_s)

    def _try_anchor(self, patience_s: float) -> _Anchor | None:
        event = torch.Event(self._device, enable_timing=True)
        before = time.perf_counter()
        event.record(self._idle_stream)
        while not event.query():
            if time.perf_counter() - before > patience_s:
                return None
        after = time.perf_counter()
        return _Anchor(event, (before + after) / 2, (after - before) / 2)
