"""One rank's steps, in the device's time."""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from dplab.io.traces.collectives import Enclosing, Size, Traced, collectives, first_input
from dplab.io.traces.events import Events
from dplab.io.traces.phases import Cutter, Window, within
from dplab.timeline.metrics import Intervals, union
from dplab.timeline.tables import RankStep, Span

_UNMATCHED = 2**20  # orders from here on are one rank's own


class Backward(NamedTuple):
    """A backward pass that sent buckets."""

    buckets: list[Size | None]
    gradients: list[Size | None]  # in order of arrival
    counts: list[int]  # gradients that had arrived when each bucket was launched
    shares: list[float]  # of the pass, for each gradient
    bucket_shares: list[float]


def _intervals(start: np.ndarray, end: np.ndarray) -> Intervals:
    return Intervals(np.zeros(len(start), np.intp), start, end)


def _edges(traced: list[Traced]) -> Intervals:
    return _intervals(np.array([own.start for own in traced]), np.array([own.end for own in traced]))


class RankTrace:
    def __init__(self, events: Events, rank: int, world_size: int, origin_us: float) -> None:
        self._events, self._rank, self._world_size, self._origin_us = events, rank, world_size, origin_us
        kernels = events.kernels
        self._launches = np.ascontiguousarray(kernels["launch"])
        ends = kernels["end"].copy()
        # Of the kernels without a launch, only those ahead of all the others are known to come first.
        seen = np.isfinite(self._launches)
        ends[
            ~seen & (kernels["start"] > kernels["start"][seen].min(initial=-np.inf if not seen.any() else np.inf))
        ] = -np.inf
        self._done = np.append(-np.inf, np.maximum.accumulate(ends))
        self._in_gradient = Enclosing(events.host["gradient"])
        self._cutter = Cutter(events)
        windows, self.note = self._cutter.steps()
        self.traced = collectives(events, world_size)
        first = self._on_device(windows[0].start)
        # A kernel without a launch belongs to the step that it runs in, or to none if it ran before the first.
        placed = [
            own if np.isfinite(own.launch) else own._replace(launch=own.start if own.start > first else -np.inf)
            for own in self.traced
        ]
        self._placed = sorted(placed, key=lambda own: own.launch)
        self._idle = union(_edges(placed), without=_intervals(kernels["start"], kernels["end"]))
        self.last_backward: Backward | None = None
        self.steps = [self._step(window) for window in windows]

    def _on_device(self, host_time: float) -> float:
        """When a CUDA event recorded at `host_time` would have fired."""
        return max(host_time, float(self._done[np.searchsorted(self._launches, host_time)]))

    def _span(self, kind: str, name: str, start: float, end: float, *about: Any) -> Span:
        return Span(kind, name, (start - self._origin_us) / 1e3, (end - self._origin_us) / 1e3, *about)

    def _step(self, window: Window) -> RankStep:
        spans: list[Span] = []
        began, order, reduced_at = window.start, 0, -np.inf
        for kind, ended in self._cutter.phases(window):
            start, end = self._on_device(began), self._on_device(ended)
            first, last = (bisect_left(self._placed, time, key=lambda own: own.launch) for time in (began, ended))
            buckets: list[Traced] = []
            for own in self._placed[first:last]:
                whole_world = own.group_size in (None, self._world_size) and own.kind not in ("send", "recv")
                place = order if whole_world else _UNMATCHED * (1 + self._rank % 2000) + len(spans)
                order += whole_world
                nbytes = own.size.nbytes if own.size else 0
                is_map = bool(own.size and own.size.dtype == "int32")
                if kind == "backward" and own.kind == "all_reduce" and not is_map and self._in_gradient.at(own.launch):
                    about = (nbytes, len(buckets), place)
                    name, full = f"bucket {len(buckets)}", min(self._on_device(own.launch), own.start)
                    spans += [
                        self._span("queued", name, full, own.start, *about),
                        self._span(own.kind, name, own.start, own.end, *about),
                    ]
                    buckets.append(own)
                    continue
                name = "buffers" if (own.kind, kind) == ("broadcast", "forward") else own.kind
                spans.append(self._span(own.kind, name, own.start, own.end, nbytes, -1, place))
                if not len(self._launches):  # on a CPU the trace shows no wait, but these calls block
                    spans.append(self._span("blocked", "blocked", own.launch, own.end))
            if buckets:
                reduced_at = max(own.end for own in buckets)
                self.last_backward = self._backward(began, ended, buckets)
            if kind == "copy_out":
                start = min(max(start, reduced_at), end)
            spans.append(self._span(kind, kind.replace("_", "-"), start, end))
            began = ended
        start, end = self._on_device(window.start), self._on_device(began)
        if len(self._launches):
            inside = (self._idle.end > start) & (self._idle.start < end)
            idle = zip(self._idle.start[inside].tolist(), self._idle.end[inside].tolist(), strict=True)
            spans += [self._span("blocked", "blocked", max(a, start), min(b, end)) for a, b in idle]
        spans.sort(key=lambda span: span.start_ms)
        whole = self._span("", "", start, end)
        return RankStep(self._rank, window.number, whole.start_ms, whole.end_ms, spans)

    def _backward(self, began: float, ended: float, buckets: list[Traced]) -> Backward:
        host = self._events.host
        arrivals = within(host["gradient"], began, ended)
        start = self._on_device(began)
        length = max(self._on_device(ended) - start, 1e-3)
        sizes = [
            next(filter(None, (first_input(e.arguments()) for e in within(host["shape"], own.start, own.end))), None)
            for own in arrivals
        ]
        return Backward(
            buckets=[own.size for own in buckets],
            gradients=sizes,
            counts=[bisect_left(arrivals, own.launch + 1e-4, key=lambda event: event.start) for own in buckets],
            shares=[(self._on_device(own.end) - start) / length for own in arrivals],
            bucket_shares=[(self._on_device(own.launch) - start) / length for own in buckets],
        )

    def kernel_overlap(self) -> float | None:
        """HolisticTraceAnalysis's figure: over kernels alone, summed over all steps but the last."""
        events = self._events
        marked = events.host["step"]
        kernels, comm = events.kernels[~events.kernels["is_copy"]], _nccl(events)
        if len(marked) > 1:
            kernels = kernels[np.isfinite(kernels["launch"]) & (kernels["launch"] < marked[-1].start)]
            comm = [own for own in comm if -np.inf < own.launch < marked[-1].start]
        # It also rounds each kernel inwards to whole microseconds, which shortens tiny ones noticeably.
        sending, computing = (
            _intervals(np.ceil(own.start), np.maximum(np.floor(own.end), np.ceil(own.start)))
            for own in (_edges(comm), _intervals(kernels["start"], kernels["end"]))
        )
        total, exposed = union(sending).total(1)[0], union(sending, without=computing).total(1)[0]
        return float(1 - exposed / total) if total else None


def _nccl(events: Events) -> list[Traced]:
    return [Traced("", launch, kernel.start, kernel.end, None, None) for kernel, launch, _ in events.nccl_kernels]
