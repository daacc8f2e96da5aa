"""The dashboard as its user sees it."""

import contextlib
import time
from os import PathLike
from pathlib import Path
from typing import Any

import ipywidgets as w
import plotly.graph_objects as go

from dplab import checks, workloads
from dplab.config.settings import Settings
from dplab.config.strategies import STRATEGIES
from dplab.config.workload import Workload
from dplab.costs.link import Link
from dplab.io.loading import load
from dplab.io.recording import recordings_in
from dplab.io.sources import json_files_by_depth
from dplab.io.traces.events import NotATrace
from dplab.runtime.controller.background import WINDOW, BackgroundRunner, Request
from dplab.runtime.controller.lab import Lab
from dplab.runtime.controller.pickling import pack_workload
from dplab.search import tuner
from dplab.simulation.scaling import WORLD_SIZES
from dplab.timeline.timeline import Timeline
from dplab.view import notebook
from dplab.view.dashboard.controls import Controls, disable, row
from dplab.view.dashboard.feeds import Feed, FolderFeed, LiveFeed, SavedFeed
from dplab.view.dashboard.forecasts import Forecasts
from dplab.view.dashboard.renderer import Renderer
from dplab.view.dashboard.widget import Channel, Chart

PAUSE_AFTER_S = 600.0
_DRAG_SETTLES_S = 0.08
# On a CPU the default model's gradients then take as long to send as to compute. On a GPU gloo could go little faster.
_TEACHING_LINKS = {"cpu": Link(gbps=1.5, latency_us=50), "cuda": Link(gbps=10, latency_us=50)}
_MISSING_EXTENSION = (
    "its server lacks the widget extensions. Run `pip install ipywidgets anywidget` in the environment that "
    "JupyterLab itself runs in, which need not be the kernel's, and reload the page."
)
_OPEN: list[Dashboard] = []


class Dashboard(w.VBox):
    """See `dplab.dashboard`."""

    def __init__(self, feed: Feed, controls: Controls, stream: BackgroundRunner | None) -> None:
        self.feed, self.controls, self.stream, self.slider = feed, controls, stream, controls.slider
        self.channel = Channel(self._on_message)
        self.renderer = renderer = Renderer(feed, controls, stream, self.channel)
        actions = {"Run": self.run, "Pause": self.pause, "Pin": self.pin, "Tune": self.tune}
        actions = actions if stream else {"Resume": self.run, "Pin": self.pin}
        self.buttons = {
            name: w.Button(description=name, layout={"width": "auto", "min_width": "58px"}) for name in actions
        }
        for name, button in self.buttons.items():
            button.on_click(lambda _, action=actions[name]: action())
        children = [
            row([*controls.top, *self.buttons.values()], "top"),
            controls.slider,
            controls.beside,
            controls.more,
            w.HTML(f"Loading the chart… If this text stays: {_MISSING_EXTENSION}").add_class("dplab-fallback"),
            Chart(self.channel, controls.slider),
        ]
        super().__init__(children)
        self.add_class("dplab")

        self._cell = notebook.current_cell()
        for earlier in [board for board in _OPEN if self._cell and self._cell.repeats(board._cell)]:
            earlier.close()
        _OPEN.append(self)
        self._raised: Exception | None = None
        self._has_been_shown = False
        self._stop_watching = notebook.after_each_cell(self._raise_unseen_failure)
        controls.on_change, renderer.on_drawn = self._on_controls, self._update_buttons
        if stream:
            stream.on_change, stream.on_request = renderer.wake, self._on_stream
            stream.run()
        else:
            controls.check = self._check_predictable
        renderer.start()

    @property
    def timeline(self) -> Timeline | None:
        """The measured steps under the current settings, or else what the chart shows."""
        shown = self.renderer.shown
        return self.feed.timeline(self.controls.request) or (shown.run if shown else None)

    @property
    def figure(self) -> go.Figure:
        """A copy of the Gantt chart as it is now."""
        return go.Figure(self.renderer.content and self.renderer.content["figure"])

    @property
    def error(self) -> Exception | None:
        return self.renderer.fault or (self.stream.error if self.stream else None)

    def run(self) -> None:
        """Go on training. Without a Lab, go back to the run's own settings and steps."""
        self.renderer.opened, self.controls.refusal = None, ""
        if isinstance(self.feed, SavedFeed):
            self.controls.show(self.feed.request)
        else:
            self._live().run()
        self.renderer.wake()

    def pause(self) -> None:
        self._live().pause()

    def tune(self) -> None:
        """Run the tuner in the background, and apply its result."""
        stream = self._live()
        if reason := self._why_not_tune():
            raise ValueError(reason)
        self.renderer.opened, self.controls.refusal = None, ""
        stream.run(tune=True)

    def pin(self) -> None:
        """Keep a typical step of what is shown under the chart, to compare with; or let it go."""
        shown = None if self.renderer.pinned else self.renderer.shown
        self.renderer.pinned = shown and shown._replace(step=shown.run.typical_step, title=f"pinned: {shown.run.label}")
        self.renderer.wake()

    def wait(self, steps: int = 1, timeout_s: float = 600.0) -> Timeline:
        """Block until `steps` steps have run under the current settings, and are shown. Raises any failure.

        End a notebook with it, so that nbval sees what happened in the background.
        """
        checks.whole_number("steps", steps, least=1, most=WINDOW)
        deadline = time.monotonic() + checks.amount("timeout_s", timeout_s, "seconds")
        stream = self.stream

        def is_shown() -> bool:
            shown = self.renderer.catch_up(deadline - time.monotonic())
            if error := self.error:
                self._raised = error
                raise error
            return shown

        while True:
            stopped, shown = stream and not stream.running, is_shown()
            timeline = self.feed.timeline(self.controls.request) if stream else self.timeline
            have = len(timeline.step_numbers) if timeline else 0
            enough = timeline and (have >= steps or timeline.facts.origin == "predicted")
            if timeline and enough and not (stream and stream.is_tuning) and is_shown():
                return timeline
            if stream and stopped and shown:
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
        self.renderer.close()
        for widget in (*self.children, self.controls.model, self.channel, self.layout):
            _close_with_parts(widget)
        super().close()

    def _live(self) -> BackgroundRunner:
        if not self.stream:
            raise ValueError("This dashboard shows a saved run and has no workers; pass a Lab to dplab.dashboard.")
        return self.stream

    def _why_not_tune(self) -> str:
        request, shown = self.controls.request, self.renderer.shown
        return tuner.why_not(request.settings, request.world_size, shown.run.facts.parameters if shown else ())

    def _check_predictable(self, request: Request) -> None:
        if not (basis := self.feed.basis(request)):
            raise ValueError("There is no step yet to predict from.")
        if self.slider.disabled or request.context != self.controls.request.context:
            Forecasts(basis, request.settings, request.world_size)

    def _on_controls(self, dragging: bool) -> None:
        self.renderer.opened = None
        self.renderer.wake()
        if self.stream:
            self.stream.want(self.controls.request, settle_s=_DRAG_SETTLES_S * dragging)

    def _on_stream(self, request: Request, refusal: str) -> None:
        self.controls.show(request, refusal)
        self.renderer.wake()

    def _on_message(self, message: dict[str, Any]) -> None:
        """From widget.js."""
        self._has_been_shown = True
        if place := message.get("open"):
            self.renderer.opened = self.feed.open(*place) or self.renderer.opened
            if self.stream:
                self.stream.pause()
        self.renderer.listed = message.get("list", self.renderer.listed)
        self.renderer.wake()

    def _update_buttons(self) -> None:
        renderer, request, buttons = self.renderer, self.controls.request, self.buttons
        buttons["Pin"].description = "Unpin" if renderer.pinned else "Pin"
        disable(buttons["Pin"], "Nothing is drawn yet." * (not renderer.shown), "Keep this step to compare with.")
        if self.stream:
            disable(buttons["Tune"], self._why_not_tune(), "Find the best buckets.")
        else:
            away = renderer.opened or (renderer.shown and not self.feed.has_measured(request))
            disable(buttons["Resume"], "This is the run itself." * (not away), "Go back to the run itself.")

    def _raise_unseen_failure(self, _: object) -> None:
        """With no browser, as under nbval, nobody would see the failure in the dashboard."""
        if (error := self.error) and error is not self._raised and not self._has_been_shown:
            self._raised = error
            raise error

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}  # which it would cut short

    def __repr__(self) -> str:
        return (
            f"A dplab dashboard, which needs a running kernel. If you see this text in JupyterLab: {_MISSING_EXTENSION}"
        )


def _close_with_parts(widget: w.Widget) -> None:
    """ipywidgets keeps every widget alive until it is closed."""
    parts = [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]
    for part in parts:
        if isinstance(part, w.Widget):
            _close_with_parts(part)
    widget.close()


def _feed_of(path: Path) -> SavedFeed:
    if path.is_file():
        return SavedFeed(load(path))
    if not recordings_in(path) and any(json_files_by_depth(path)):
        with contextlib.suppress(NotATrace):  # such as a config.json, beside a recording that is still to come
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
        knows_blocks = not (feed.run and feed.run.facts.origin == "imported")
        strategies = [name for name, own in STRATEGIES.items() if knows_blocks or not own.sharder]
        return Dashboard(feed, Controls(feed.request, {}, WORLD_SIZES, strategies, live=False), None)
    if not isinstance(source, Lab):
        raise TypeError(f"dashboard got a {type(source).__name__} first; pass a Lab, a Timeline or a folder.")
    source.supervisor.check_open()
    if fixed := settings.keys() & {"steps", "warmup"}:
        raise ValueError(f"A dashboard runs until it is paused; leave {min(fixed)} out, or use lab.run.")
    workload = workloads.DEFAULT if workload is None else workload
    hardware = source.supervisor.hardware
    if isinstance(workload, str) and (hardware.device == "cpu" or hardware.shared_gpu):
        settings.setdefault("link", _TEACHING_LINKS[hardware.device])
    chosen, pickled = Settings().changed(**settings), pack_workload(workload)
    name = workload if isinstance(workload, str) else f"{workload.name or 'workload'} (yours)"
    request = Request(name, source.world_size, chosen, pickled)
    stream = BackgroundRunner(source, request, checks.amount("pause_after_s", pause_after_s, "seconds"))
    choices = {name: pickled} | {built_in: built_in for built_in in workloads.NAMES}
    return Dashboard(LiveFeed(stream), Controls(request, choices, range(1, 9), STRATEGIES, live=True), stream)
