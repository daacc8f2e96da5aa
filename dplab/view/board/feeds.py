"""Where the dashboard's steps come from: a stream from the lab, a saved run, or a recording in progress."""

import itertools
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Protocol

from dplab.control.stream import WINDOW, Entry, Request, Stream
from dplab.core.settings import Settings
from dplab.core.timeline import Timeline
from dplab.importers.recording import Recording
from dplab.view.board.controls import Controls
from dplab.view.gantt import Panel

_POLL_S = 1.0
_FEWEST_STEPS = 5


class Point(NamedTuple):
    serial: int
    request: Request
    step_ms: float


class Feed(Protocol):
    waiting: str = ""  # what to say while there is no step

    def points(self) -> list[Point]:
        """The steps that can be revisited, oldest first."""

    def latest(self) -> Point | None: ...

    def poll(self, controls: Controls) -> list[float]:
        """Look for new steps, if it takes looking. Returns the seconds until the next look, if any."""
        return []

    def panel(self, serial: int | None, request: Request) -> Panel | None:
        """That step; for None, the step to show for `request`, if one was measured."""

    def basis(self, request: Request) -> Timeline | None:
        """The best run to predict `request` from."""

    def timeline(self, request: Request) -> Timeline | None:
        """All steps kept that ran under `request`."""


class LiveFeed(Feed):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def _entries(self) -> list[Entry]:
        with self._stream.changed:
            return list(self._stream.history)

    def points(self) -> list[Point]:
        return [Point(entry.serial, entry.request, entry.step_ms) for entry in self._entries()]

    def latest(self) -> Point | None:
        entry = self._stream.history[-1] if self._stream.history else None
        return entry and Point(entry.serial, entry.request, entry.step_ms)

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
        usable = [
            entry
            for entry in latest.values()
            if entry.request.workload == request.workload and entry.request.settings.strategy == "ddp"
        ]

        def merit(entry: Entry) -> tuple[bool, int, int]:
            return entry.request.context == request.context, min(len(entry.collector.steps), 4), entry.serial

        return max(usable, key=merit).collector.timeline() if usable else None

    def timeline(self, request: Request) -> Timeline | None:
        entries = [entry for entry in self._entries() if entry.request == request]
        if not entries:
            return None
        latest = entries[-1].collector
        return latest.timeline([entry.stamps for entry in entries if entry.collector is latest])


class SavedFeed(Feed):
    def __init__(self, run: Timeline | None) -> None:
        self.request = Request("recording", 1, Settings())
        self._show(run)

    def _show(self, run: Timeline | None) -> None:
        self._run, self._points = run, []
        if run:
            self.request = Request(run.facts.workload, run.world_size, run.settings)
        if run and run.facts.origin != "predicted":
            self._points = [
                Point(step, self.request, ms) for step, ms in zip(run.step_numbers, run.step_ms.tolist(), strict=True)
            ]

    def points(self) -> list[Point]:
        return self._points

    def latest(self) -> Point | None:
        return self._points[-1] if self._points else None

    def panel(self, serial: int | None, request: Request) -> Panel | None:
        if not self._run or (serial is None and request != self.request):
            return None
        return Panel(
            self._run,
            serial if serial is not None and serial in self._run.step_numbers else self._default_step(self._run),
        )

    def _default_step(self, run: Timeline) -> int:
        return run.typical_step

    def basis(self, request: Request) -> Timeline | None:
        return self._run

    def timeline(self, request: Request) -> Timeline | None:
        return self._run if request == self.request else None


class FolderFeed(SavedFeed):
    """The latest steps of the newest recording in a folder, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        super().__init__(None)
        self._recording = Recording(folder, keep=WINDOW)
        self._polled_at = -_POLL_S
        self.waiting = f"Waiting for a recording's first step in {folder.resolve()}…"

    def poll(self, controls: Controls) -> list[float]:
        if (wait_s := self._polled_at + _POLL_S - time.monotonic()) > 0:
            return [wait_s]
        self._polled_at = time.monotonic()
        if self._recording.read_on() and (run := self._recording.timeline()):
            untouched = controls.request == self.request
            self._show(run)
            if untouched and controls.request != self.request:
                controls.show(self.request)
        return [_POLL_S]

    def _default_step(self, run: Timeline) -> int:
        return run.step_numbers[-1]


def medians_by_request(points: list[Point], latest: int) -> dict[Request, float]:
    times: defaultdict[Request, list[float]] = defaultdict(list)
    for _, run in itertools.groupby(points, lambda point: id(point.request)):  # hashing each would be slow
        own = list(run)
        times[own[0].request] += [point.step_ms for point in own]
    # A cap that a drag only passed through has a step or two, and the browser was busy during them.
    enough = min(_FEWEST_STEPS, latest)
    return {request: statistics.median(own[-latest:]) for request, own in times.items() if len(own) >= enough}
