"""Where the dashboard's steps come from: a stream from the lab, or a saved run."""

import statistics
from collections import defaultdict
from typing import NamedTuple, Protocol

from dplab.control.stream import Entry, Request, Stream
from dplab.core.timeline import Timeline
from dplab.view.gantt import Panel


class Point(NamedTuple):
    serial: int
    request: Request
    step_ms: float


class Feed(Protocol):
    def points(self) -> list[Point]:
        """The steps that can be revisited, oldest first."""

    def panel(self, serial: int | None, request: Request) -> Panel | None:
        """That step; for None, the step to show for `request`, if one was measured."""

    def basis(self, request: Request) -> Timeline | None:
        """The best run to predict `request` from."""

    def timeline(self, request: Request) -> Timeline | None:
        """All steps kept that ran under `request`."""


class LiveFeed:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def _entries(self) -> list[Entry]:
        with self._stream.changed:
            return list(self._stream.history)

    def points(self) -> list[Point]:
        return [Point(entry.serial, entry.request, entry.step_ms) for entry in self._entries()]

    def panel(self, serial: int | None, request: Request) -> Panel | None:
        entries = self._entries()
        if serial is not None:
            entry = next((entry for entry in entries if entry.serial == serial), None)
            run = entry and entry.collector.timeline([entry.stamps])
        else:
            run = entries[-1].collector.timeline() if entries and entries[-1].request == request else None
        return Panel(run, run.step_numbers[-1]) if run else None

    def basis(self, request: Request) -> Timeline | None:
        # A run on another link still shows the model; the newest that is closest to the request serves best.
        latest = {id(entry.collector): entry for entry in self._entries()}
        usable = [entry for entry in latest.values() if entry.request.workload == request.workload]

        def merit(entry: Entry) -> tuple[bool, int, int]:
            return entry.request.context == request.context, min(len(entry.collector.steps), 4), entry.serial

        return max(usable, key=merit).collector.timeline() if usable else None

    def timeline(self, request: Request) -> Timeline | None:
        entries = [entry for entry in self._entries() if entry.request == request]
        if not entries:
            return None
        latest = entries[-1].collector
        return latest.timeline([entry.stamps for entry in entries if entry.collector is latest])


class SavedFeed:
    def __init__(self, run: Timeline) -> None:
        self._run = run
        self.request = Request(run.facts.workload, run.world_size, run.settings)
        times = zip(run.step_numbers, run.per_step["step_ms"].tolist(), strict=True)
        self._points = [Point(step, self.request, ms) for step, ms in times if run.facts.origin != "predicted"]

    def points(self) -> list[Point]:
        return self._points

    def panel(self, serial: int | None, request: Request) -> Panel | None:
        if serial is None and request != self.request:
            return None
        return Panel(self._run, self._run.typical_step if serial is None else serial)

    def basis(self, request: Request) -> Timeline | None:
        return self._run

    def timeline(self, request: Request) -> Timeline | None:
        return self._run if request == self.request else None


def medians_by_request(points: list[Point], latest: int) -> dict[Request, float]:
    times = defaultdict(list)
    for point in points:
        times[point.request].append(point.step_ms)
    return {request: statistics.median(own[-latest:]) for request, own in times.items()}
