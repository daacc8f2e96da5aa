"""The dashboard as its user sees it."""

import time
from os import PathLike
from pathlib import Path
from typing import Any

import ipywidgets as w

from dplab import workloads
from dplab.control.lab import Lab
from dplab.control.parcels import pack_workload
from dplab.control.stream import WINDOW, Request, Stream
from dplab.core import checks
from dplab.core.link import Link
from dplab.core.settings import Settings
from dplab.core.timeline import Timeline
from dplab.core.workload import Workload
from dplab.importers.loading import load
from dplab.importers.recording import sessions
from dplab.simulate.scaling import WORLD_SIZES
from dplab.view.board import kernel, texts
from dplab.view.board.controls import Controls, row
from dplab.view.board.feeds import Feed, FolderFeed, LiveFeed, SavedFeed
from dplab.view.board.painter import Painter

PAUSE_AFTER_S = 600.0
_DRAG_SETTLES_S = 0.08
# On a CPU the default model's gradients then take as long to send as to compute. On a GPU gloo could go little faster.
_TEACHING_LINKS = {"cpu": Link(gbps=1.5, latency_us=50), "cuda": Link(gbps=10, latency_us=50)}
_OPEN: list["Dashboard"] = []


class Dashboard(w.VBox):
    """See `dplab.dashboard`."""

    def __init__(self, feed: Feed, controls: Controls, stream: Stream | None) -> None:
        self.feed, self.controls, self.stream = feed, controls, stream
        self.painter = painter = Painter(feed, controls, stream)
        self.slider, self.figure = controls.slider, painter.chart
        actions = {"Run": self.run, "Pause": self.pause, "Pin": self.pin, "Tune": self.tune}
        self.buttons = {name: w.Button(description=name, layout={"width": "70px"}) for name in actions}
        for name, button in self.buttons.items():
            button.on_click(lambda _, action=actions[name]: action())
        top = [*controls.top, *(button for name, button in self.buttons.items() if stream or name == "Pin")]
        children = [
            w.HTML(texts.STYLE, layout={"display": "none"}),
            row([*top, painter.status]),
            controls.sizing,
            painter.tiles,
            painter.chart,
            painter.details,
            painter.trends,
            painter.notes,
            painter.output,
            controls.more,
        ]
        super().__init__(children)
        self.add_class("dplab")

        self._cell = kernel.current_cell()
        for earlier in [board for board in _OPEN if self._cell and self._cell.repeats(board._cell)]:
            earlier.close()
        _OPEN.append(self)
        self._raised: Exception | None = None
        self._stop_watching = kernel.after_each_cell(self._raise_unseen_failure)
        controls.on_change, painter.on_revisit = self._on_controls, self._hold_for_revisit
        if stream:
            stream.on_change, stream.on_tuned = painter.wake, controls.show
            stream.run()
        painter.wake()

    @property
    def timeline(self) -> Timeline | None:
        """The measured steps under the current settings, or else what the chart shows."""
        shown = self.painter.shown
        return self.feed.timeline(self.controls.request) or (shown.run if shown else None)

    @property
    def error(self) -> Exception | None:
        return self.painter.fault or (self.stream.error if self.stream else None)

    def run(self) -> None:
        self.painter.revisited = None
        self._live().run()

    def pause(self) -> None:
        self._live().pause()

    def tune(self) -> None:
        """Run the tuner in the background, and apply its result."""
        self.painter.revisited = None
        self._live().run(tune=True)

    def pin(self) -> None:
        """Keep a typical step of what is shown under the chart, to compare with; or let it go."""
        shown = None if self.painter.pinned else self.painter.shown
        self.painter.pinned = shown and shown._replace(step=shown.run.typical_step)
        self.buttons["Pin"].description = "Unpin" if self.painter.pinned else "Pin"
        self.painter.wake()

    def wait(self, steps: int = 1, timeout_s: float = 600.0) -> Timeline:
        """Block until `steps` steps have run under the current settings, and are shown. Raises any failure.

        End a notebook with it, so that nbval sees what happened in the background.
        """
        checks.whole_number("steps", steps, least=1, most=WINDOW)
        deadline = time.monotonic() + checks.amount("timeout_s", timeout_s, "seconds")
        while True:
            with self.painter.painted:
                self.painter.painted.wait_for(lambda: self.painter.settled, 0.05)
                settled = self.painter.settled
            if error := self.error:
                self._raised = error
                raise error
            stream, request = self.stream, self.controls.request
            have = sum(point.request == request for point in self.feed.points())
            timeline = self.timeline if settled and (not stream or have >= steps) else None
            if (
                timeline
                and (len(timeline.step_numbers) >= steps or timeline.facts.origin == "predicted")
                and not (stream and stream.is_tuning)
            ):
                return timeline
            if stream and not stream.running and settled and not self.error:
                raise RuntimeError(f"The dashboard has fewer than {steps} steps, and is not running. {stream.status}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The dashboard had {have} of {steps} steps after {timeout_s:g} s; raise timeout_s.")
            time.sleep(0.01)

    def close(self) -> None:
        if self not in _OPEN:
            return
        _OPEN.remove(self)
        self._stop_watching()
        if self.stream:
            self.stream.close()
        self.painter.close()
        for widget in (*self.children, *self.buttons.values(), self.layout):
            _close_with_parts(widget)
        super().close()

    def _live(self) -> Stream:
        if not self.stream:
            raise ValueError("This dashboard shows a saved run and has no workers; pass a Lab to dplab.dashboard.")
        return self.stream

    def _on_controls(self, dragging: bool) -> None:
        self.painter.revisited = None
        self.painter.wake()
        if self.stream:
            self.stream.want(self.controls.request, settle_s=_DRAG_SETTLES_S * dragging)

    def _hold_for_revisit(self) -> None:
        if self.stream:
            self.stream.pause("Paused at an earlier step. Press Run to go on.")

    def _raise_unseen_failure(self, _: object) -> None:
        """With no browser, as under nbval, nobody would see the failure in the dashboard."""
        if (error := self.error) and error is not self._raised and not self.figure.has_been_shown:
            self._raised = error
            raise error

    def __repr__(self) -> str:
        return "Dashboard(run this cell in JupyterLab to see it)"


def _close_with_parts(widget: w.Widget) -> None:
    """ipywidgets keeps every widget alive until it is closed."""
    parts = [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]
    for part in parts:
        if isinstance(part, w.Widget):
            _close_with_parts(part)
    widget.close()


def _feed_of(path: Path) -> SavedFeed:
    if path.is_file() or (not sessions(path) and any(path.glob("*.json*"))):
        return SavedFeed(load(path))
    return FolderFeed(path)


def dashboard(
    source: Lab | Timeline | str | PathLike[str],
    workload: Workload | str | None = None,
    *,
    pause_after_s: float = PAUSE_AFTER_S,
    **settings: Any,
) -> Dashboard:
    """A live Gantt chart of `workload` on a Lab, with a bucket-size slider. It returns at once.

    `settings` are those of `Lab.run`. With fewer than two GPUs a built-in workload starts on an emulated
    link, unless `link` is given. Given a Timeline in place of a Lab, the controls show predictions.
    Given the folder of `dplab.record`, it follows the recording.
    """
    if isinstance(source, Timeline | str | PathLike):
        if workload is not None or settings:
            raise TypeError("Without a Lab, a dashboard takes no workload or settings; use dplab.predict first.")
        feed = SavedFeed(source) if isinstance(source, Timeline) else _feed_of(Path(source).expanduser())
        return Dashboard(feed, Controls(feed.request, {}, WORLD_SIZES, live=False), None)
    if not isinstance(source, Lab):
        raise TypeError(f"dashboard got a {type(source).__name__} first; pass a Lab, a Timeline or a folder.")
    source.crew.check_open()
    if fixed := settings.keys() & {"steps", "warmup"}:
        raise ValueError(f"A dashboard runs until it is paused; leave {min(fixed)} out, or use lab.run.")
    workload = workloads.DEFAULT if workload is None else workload
    hardware = source.crew.hardware
    if isinstance(workload, str) and (hardware.device == "cpu" or hardware.shared_gpu):
        settings.setdefault("link", _TEACHING_LINKS[hardware.device])
    chosen, parcel = Settings().changed(**settings), pack_workload(workload)
    name = workload if isinstance(workload, str) else f"{workload.name or 'workload'} (yours)"
    request = Request(name, source.world_size, chosen, parcel)
    stream = Stream(source, request, checks.amount("pause_after_s", pause_after_s, "seconds"))
    choices = {name: parcel} | {built_in: built_in for built_in in workloads.NAMES}
    return Dashboard(LiveFeed(stream), Controls(request, choices, range(1, 9), live=True), stream)
