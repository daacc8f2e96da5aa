"""The one thread that writes to the dashboard's charts and texts."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

import ipywidgets as w

from dplab.analysis.diagnosis import diagnose
from dplab.control.stream import RECENT_STEPS, WINDOW, Request, Stream
from dplab.core.timeline import Timeline
from dplab.core.units import MIB
from dplab.view import gantt
from dplab.view.board import texts, trends
from dplab.view.board.controls import Controls
from dplab.view.board.feeds import Feed, medians_by_request
from dplab.view.board.forecasts import Forecasts
from dplab.view.board.live_figure import LiveFigure
from dplab.view.gantt import Panel
from dplab.view.report import bucket_details

# Ranks on a CPU share its cores with the kernel, and often with the browser: most steps should meet no frame.
_STEP_FRAME_S = {"cpu": 1.2, "cuda": 0.3}
_TRENDS_FRAME_S = 2.0
_TRENDS_AFTER_CHANGE_S = 0.5
_DRAG_PATIENCE_S = 0.25  # for the browser's answer to the last frame
_STEP_PATIENCE_S = 1.0
_AXIS_HEADROOM = 1.12
_AXIS_LEAST_USE = 0.7
_STEADY_STEPS = 8
_SHARED_CORES = "Drawing takes time from CPU ranks; lab.run and Tune measure undisturbed."


class _View(NamedTuple):
    """What the chart should show, apart from which step. A change is painted at once."""

    request: Request
    measured: bool
    revisited: int | None
    pinned: Panel | None


class Painter:
    """It paints the newest state and skips those between, so a slow browser only sees fewer frames.

    A thread, and not the kernel's event loop, because that stands still while a cell runs.
    """

    def __init__(self, feed: Feed, controls: Controls, stream: Stream | None) -> None:
        self._feed, self._controls, self._stream = feed, controls, stream
        self._forecasts = Forecasts(feed)
        self._wake = threading.Event()
        self.chart = LiveFigure(gantt.empty_figure(), self._wake.set)
        self.trends = LiveFigure(trends.empty_figure(), self._wake.set)
        self.tiles, self.status, self.notes, self.details, self.output = (w.HTML() for _ in range(5))
        self.chart.on_point_click(self._list_bucket)
        self.trends.on_point_click(self._revisit)
        self.shown: Panel | None = None
        self.pinned: Panel | None = None
        self.revisited: int | None = None
        self.on_revisit = lambda: None
        self.fault: Exception | None = None
        self.painted = threading.Condition()
        self.settled = False
        self._closed = False

        self._view: _View | None = None
        self._serial: int | None = None
        self._drawn: tuple[gantt.Drawing, list[Panel]] | None = None
        self._axis: tuple[Request | None, float] = (None, 0.0)
        self._forecast: tuple[Request | None, float] = (None, 0.0)
        self._tiles = ""
        self._chart_at = self._trends_at = 0.0
        self._trends_state: object = None
        self._medians: OrderedDict[Request, float] = OrderedDict()
        self._serials: dict[int, list[int]] = {}
        self._finding: tuple[Request | None, Timeline | None, str] = (None, None, "")
        self._thread = threading.Thread(target=self._work, name="dplab-painter", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self.painted:
            self.settled = False
            self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _work(self) -> None:
        due_s: list[float] = []
        while True:
            self._wake.wait(min(due_s, default=None))
            self._wake.clear()
            if self._closed:
                return
            try:
                due_s = [*self._feed.poll(self._controls), *self._paint()]
            except Exception as error:
                self.fault, due_s = error, []
                self.output.value = texts.failure(error)
            with self.painted:
                self.settled = not self._wake.is_set() and (self.fault is not None or self._view == self._wanted())
                self.painted.notify_all()

    def _wanted(self) -> _View:
        request, latest = self._controls.request, self._feed.latest()
        return _View(request, bool(latest and latest.request == request), self.revisited, self.pinned)

    def _paint(self) -> list[float]:
        """Returns the seconds until each thing that was put off is due."""
        view, latest, now = self._wanted(), self._feed.latest(), time.monotonic()
        serial, changed, stepped, due_s = latest.serial if latest else None, view != self._view, False, []
        if changed or (serial != self._serial and view.measured and view.revisited is None):
            wait_s = self.chart.busy_for_s(_DRAG_PATIENCE_S if changed else _STEP_PATIENCE_S)
            if not changed and self.shown:
                wait_s = max(wait_s, self._chart_at + _STEP_FRAME_S[self.shown.run.facts.hardware.device] - now)
            if wait_s > 0:
                due_s.append(wait_s)
            else:
                if changed:  # the small charts keep out of the way of a drag and its answer
                    self._trends_at = max(self._trends_at, now - _TRENDS_FRAME_S + _TRENDS_AFTER_CHANGE_S)
                self._paint_chart(view)
                self._view, self._serial, self._chart_at, stepped = view, serial, now, not changed
        if not stepped and (wait_s := self.chart.busy_for_s(_DRAG_PATIENCE_S)) > 0:
            return [*due_s, wait_s]  # anything more would only delay the chart's frame

        if (view.request, serial) != self._trends_state:
            wait_s = self._trends_at + _TRENDS_FRAME_S - now
            # While steps stream, both charts are drawn together, and so disturb one step and not two.
            streaming = self._stream and self._stream.running
            if wait_s <= 0 and (stepped or not streaming):
                self._paint_trends(view.request)
                self._trends_state, self._trends_at = (view.request, serial), now
            elif not streaming:
                due_s.append(wait_s)
        self._paint_texts(view.request)
        return due_s

    def _paint_chart(self, view: _View) -> None:
        request, self._forecasts.refusal = view.request, ""
        panel = self._feed.panel(view.revisited, request)
        if not panel and (predicted := self._forecasts.timeline(request)):
            panel, self._forecast = Panel(predicted, 0), (request, predicted.medians["step_ms"])
        # With nothing to predict from, the last step stays, under its own label.
        if not (panel := panel or self.shown):
            return
        if self.shown and panel.run.facts.buckets != self.shown.run.facts.buckets:
            self.details.value = ""
        self.shown = panel
        panels = [panel, *([view.pinned._replace(prefix="pinned: ")] if view.pinned else [])]
        drawing = gantt.draw(panels, self._axis_ms(request, panels))
        self._drawn = drawing, panels
        self.chart.show_frame([drawing.columns(trace) for trace in gantt.TRACES], drawing.layout)
        forecast = self._forecast[1] if self._forecast[0] == request and view.revisited is None else None
        self._tiles = texts.tiles(panel.run, forecast, view.pinned.run if view.pinned else None)
        if whole := panel.run.facts.trained_bytes:
            self._controls.fit_to_model(whole / MIB)

    def _axis_ms(self, request: Request, panels: list[Panel]) -> float:
        """The axis holds still while only the bucket size changes, unless a step would not fit."""
        context, axis_ms = self._axis
        run = panels[0].run
        needed_ms = max(map(gantt.length_ms, panels))
        if context != request.context or needed_ms > axis_ms:
            axis_ms = 0.0
        if not axis_ms or (self._stream and len(run.step_numbers) >= _STEADY_STEPS):
            needed_ms = max(needed_ms, *self._forecasts.curve(request, 2).values(), 0.0)
            if needed_ms < axis_ms * _AXIS_LEAST_USE:  # it was sized for a slow first step
                axis_ms = 0.0
        self._axis = request.context, axis_ms or needed_ms * _AXIS_HEADROOM
        return self._axis[1]

    def _paint_trends(self, request: Request) -> None:
        points = self._feed.points()
        self._medians |= medians_by_request(points, RECENT_STEPS if self._stream else len(points))
        while len(self._medians) > WINDOW:
            self._medians.popitem(last=False)
        self._forecasts.refresh(request)
        curve = self._forecasts.curve(request, 40)
        traces, self._serials = trends.frame(request, curve, self._medians, trends.thinned(points))
        self.trends.show_frame(traces, {})
        if (panel := self._feed.panel(None, request)) and panel.run is not self._finding[1]:
            self._finding = request, panel.run, next(map(str, diagnose(panel.run)), "")

    def _paint_texts(self, request: Request) -> None:
        stream, shown = self._stream, self.shown
        self.tiles.value = self._tiles
        status = stream.status if stream else self._forecasts.refusal or ("" if shown else self._feed.waiting)
        self.status.value = texts.paragraphs([self._controls.problem or status])
        verdict, *tuned = stream.tuning.sentences()[:-1] if stream and stream.tuning else [""]
        on_cpu = stream and shown and shown.run.facts.hardware.device == "cpu"
        self.notes.value = (
            texts.headed("Tuned", verdict)
            + texts.headed("Top finding", self._finding[2] if self._finding[0] == request else "")
            + texts.paragraphs([*tuned, *(shown.run.notes if shown else []), _SHARED_CORES if on_cpu else ""])
        )
        if stream and not self.fault:
            self.output.value = texts.failure(stream.error) + texts.printed(list(stream.log))

    def _list_bucket(self, trace: int, point: int) -> None:
        if not self._drawn:
            return
        drawing, panels = self._drawn
        bars = drawing.bars[list(gantt.TRACES)[trace]]
        if point < len(bars) and (inside := bars[point].buckets):
            run = panels[sum(bars[point].y > top for top in drawing.panel_tops[1:])].run
            self.details.value = bucket_details(run, *inside, expanded=True)

    def _revisit(self, trace: int, point: int) -> None:
        if point < len(serials := self._serials.get(trace, [])):
            self.revisited = serials[point]
            self.on_revisit()
            self.wake()
