"""Where the dashboard's steps come from: a stream from the lab, a saved run, or a recording in progress."""

import itertools
import statistics
import time
from collections import OrderedDict
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np

from dplab.config.settings import Settings
from dplab.io.recording import Recording
from dplab.runtime.controller.background import RECENT_STEPS, WINDOW, BackgroundRunner, Entry, Request
from dplab.simulation.steady import why_no_profile
from dplab.timeline.metrics import Floats
from dplab.timeline.timeline import Timeline
from dplab.view.charts.gantt import Panel
from dplab.view.dashboard.trends import History

_POLL_S = 1.0
_SILENT_S = 10.0
_FEWEST_STEPS = 5  # a cap that a drag only passed through has a step or two, and the browser was busy during them


class Feed(Protocol):
    job: object = None  # changes when another job's steps replace these
    revision: object = None  # changes whenever there is something new to draw
    steps_seen: int = 0  # of this job, under settings that differ at most in their cap
    status: str = ""
    running: bool = False

    def poll(self) -> list[float]:
        """Look for new steps, if it takes looking. Returns the seconds until the next look, if any."""
        return []

    def has_measured(self, request: Request) -> bool:
        """Whether its newest step ran under `request`."""

    def newest(self) -> Panel | None:
        """The step to draw unless another is asked for, with the steps that its medians are of."""

    def open(self, step: int, rank: int | None) -> Panel | None:
        """That step, if it is still kept."""

    def basis(self, request: Request) -> Timeline | None:
        """The best run to predict `request` from."""

    def timeline(self, request: Request) -> Timeline | None:
        """All steps kept that ran under `request`."""

    def history(self) -> History | None: ...

    def medians(self, request: Request) -> dict[float | None, float]:
        """The measured step by cap, under what else `request` says."""


class LiveFeed(Feed):
    def __init__(self, stream: BackgroundRunner) -> None:
        self._stream = stream
        self._lateness: dict[int, Floats] = {}
        self._medians: OrderedDict[Request, float] = OrderedDict()

    def poll(self) -> list[float]:
        with (stream := self._stream).changed:
            self.revision = stream.history[-1].step if stream.history else None
            self.steps_seen, self.status, self.running = stream.steps_in_context, stream.status, stream.running
        return []

    def _entries(self) -> list[Entry]:
        with self._stream.changed:
            return list(self._stream.history)

    def _by_collector(self) -> list[list[Entry]]:
        return [list(own) for _, own in itertools.groupby(self._entries(), lambda entry: entry.collector)]

    def has_measured(self, request: Request) -> bool:
        return bool(self._stream.history) and self._stream.history[-1].request == request

    def newest(self) -> Panel | None:
        runs = self._by_collector()
        return _newest_traced(_timeline(runs[-1][-RECENT_STEPS:])) if runs else None

    def open(self, step: int, rank: int | None) -> Panel | None:
        entries = [entry for entry in self._entries() if entry.step == step]
        return Panel(_timeline(entries), step, rank=rank) if entries else None

    def basis(self, request: Request) -> Timeline | None:
        # A run on another link still shows the model; the newest that is closest to the request serves best.
        usable = [
            own
            for own in self._by_collector()
            if own[0].request.workload == request.workload
            and not why_no_profile(own[0].request.settings, own[0].collector.facts.parameters)
        ]

        def merit(own: list[Entry]) -> tuple[bool, int, int]:
            return own[0].request.context == request.context, min(len(own), 8), own[0].step

        return _timeline(max(usable, key=merit)[-RECENT_STEPS:]) if usable else None

    def timeline(self, request: Request) -> Timeline | None:
        runs = [own for own in self._by_collector() if own[0].request == request]
        return _timeline(runs[-1]) if runs else None

    def history(self) -> History | None:
        entries: list[Entry] = []
        labels: list[str] = []
        for own in self._by_collector():
            if new := [entry for entry in own if entry.step not in self._lateness]:
                self._lateness.update(zip((entry.step for entry in new), _timeline(new).lateness_ms, strict=True))
            request = own[0].request
            entries += own
            labels += [
                f"{request.workload}: {request.settings.describe()}, {request.settings.link or 'real link'}"
            ] * len(own)
        if not entries:
            return None
        self._lateness = {entry.step: self._lateness[entry.step] for entry in entries}
        late = np.full((len(entries), max(map(len, self._lateness.values()))), np.nan)
        for row, ranks in zip(late, self._lateness.values(), strict=True):
            row[: len(ranks)] = ranks
        return History(
            list(self._lateness), np.array([own.step_ms for own in entries]), range(late.shape[1]), late, labels
        )

    def medians(self, request: Request) -> dict[float | None, float]:
        for own in self._by_collector():
            if len(own) >= _FEWEST_STEPS:
                recent = own[-RECENT_STEPS:]
                untraced = [entry for entry in recent if not entry.traced]
                self._medians[own[0].request] = statistics.median(entry.step_ms for entry in untraced or recent)
        while len(self._medians) > WINDOW:
            self._medians.popitem(last=False)
        return _by_cap(self._medians, request)


def _timeline(entries: list[Entry]) -> Timeline:
    run = entries[0].collector.timeline([entry.records for entry in entries])
    assert run
    return run


def _newest_traced(run: Timeline) -> Panel:
    return Panel(run, run.step_numbers[run.nearest_traced[-1]])


def _by_cap(medians: dict[Request, float], request: Request) -> dict[float | None, float]:
    alike = {own.settings: ms for own, ms in medians.items() if own.context == request.context}
    return {own.bucket_cap_mb: ms for own, ms in alike.items() if own.can_change_buckets and not own.bucket_cap_mb_list}


class SavedFeed(Feed):
    def __init__(self, run: Timeline | None) -> None:
        self.run, self.request = run, Request("recording", 1, Settings())
        if run:
            self._show(run)
            self.status = "A predicted run." if run.facts.origin == "predicted" else "A finished run."

    def _show(self, run: Timeline) -> None:
        self.run, self.revision = run, object()
        self.request = Request(run.facts.workload, run.world_size, run.settings)

    def has_measured(self, request: Request) -> bool:
        return bool(self.run) and request == self.request

    def newest(self) -> Panel | None:
        return Panel(self.run, self.run.typical_step) if self.run else None

    def open(self, step: int, rank: int | None) -> Panel | None:
        if not self.run or step not in self.run.step_numbers:
            return None
        facts = msgspec.structs.replace(self.run.facts, untraced_step_ms=())
        return Panel(Timeline(facts, self.run.tables.only(step)), step, rank=rank)

    def basis(self, request: Request) -> Timeline | None:
        return self.run

    def timeline(self, request: Request) -> Timeline | None:
        return self.run if request == self.request else None

    def history(self) -> History | None:
        return History.of(self.run) if self.run and self.run.facts.origin != "predicted" else None

    def medians(self, request: Request) -> dict[float | None, float]:
        measured = self.run and self.run.facts.origin != "predicted"
        return _by_cap({self.request: self.run.medians["step_ms"]}, request) if self.run and measured else {}


class FolderFeed(SavedFeed):
    """The latest steps of the newest recording in a folder, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        super().__init__(None)
        self._recording = Recording(folder.resolve(), keep=WINDOW)
        self._poll_at = 0.0

    def poll(self) -> list[float]:
        recording, began = self._recording, time.monotonic()
        if began < self._poll_at:
            return [self._poll_at - began]
        if recording.read_on() and (run := recording.timeline()):
            self._show(run)
            self.job, self.steps_seen = recording.name, run.step_numbers[-1] + 1
        self.status, self.running = self._describe()
        # Hundreds of ranks take long to read, and the kernel has the user's cells to run too.
        wait_s = max(_POLL_S, 3 * (time.monotonic() - began))
        self._poll_at = time.monotonic() + wait_s
        return [wait_s]

    def _describe(self) -> tuple[str, bool]:
        recording = self._recording
        if not self.run:
            missing = "" if recording.folder.exists() else ", which does not exist yet"
            return f"Waiting for a recording's first step in {recording.folder}{missing}…", False
        if recording.name != self.job:
            return "Waiting for the next job's first step; this is the job before.", False
        if recording.ended:
            return "Finished. A new job in this folder will replace it.", False
        if time.time() - recording.written_at > max(_SILENT_S, 5 * self.run.medians["step_ms"] / 1e3):
            return "No step for a while: the job is busy with something else, hangs, or was killed.", False
        return "Following the job.", True

    def newest(self) -> Panel | None:
        return _newest_traced(self.run) if self.run else None
