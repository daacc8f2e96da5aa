"""The one thread that writes to the dashboard's charts and texts."""

import threading
import time
from collections import OrderedDict

import ipywidgets as w

from dplab.control.stream import RECENT_STEPS, WINDOW, Request, Stream
from dplab.core.timeline import Timeline
from dplab.core.units import MIB
from dplab.simulate.planner import uniform_caps
from dplab.simulate.simulator import Predictor
from dplab.view import gantt
from dplab.view.board import texts, trends
from dplab.view.board.controls import Controls
from dplab.view.board.feeds import Feed, medians_by_request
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


class Painter:
    """It paints the newest state and skips those between, so a slow browser only sees fewer frames.

    A thread, and not the kernel's event loop, because that stands still while a cell runs.
    """

    def __init__(self, feed: Feed, controls: Controls, stream: Stream | None) -> None:
        self._feed, self._controls, self._stream = feed, controls, stream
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
        self._drawing: gantt.Drawing | None = None
        self._panels: list[Panel] = []
        self._view: object = None  # what the chart shows, apart from which step
        self._serial: int | None = None
        self._chart_at = self._trends_at = 0.0
        self._trends_state: object = None
        self._axis: tuple[Request | None, float] = (None, 0.0)
        self._predictor: Predictor | None = None
        self._predictor_context: Request | None = None
        self._refusal = self._tiles = ""
        self._forecast: tuple[Request | None, float] = (None, 0.0)
        self._medians: OrderedDict[Request, float] = OrderedDict()
        self._serials: dict[int, list[int]] = {}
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
        wait_s: float | None = None
        while True:
            self._wake.wait(wait_s)
            self._wake.clear()
            if self._closed:
                return
            try:
                wait_s = self._paint()
            except Exception as error:
                self.fault, wait_s = error, None
                self.output.value = texts.failure(error)
            with self.painted:
                self.settled = not self._wake.is_set() and (self.fault is not None or self._view == self._wanted_view())
                self.painted.notify_all()

    def _wanted_view(self) -> object:
        request, points = self._controls.request, self._feed.points()
        measured = bool(points) and points[-1].request == request
        return request, measured, self.revisited, self.pinned and id(self.pinned)

    def _paint(self) -> float | None:
        """Seconds until something that was put off is due."""
        stream, controls = self._stream, self._controls
        request, points, view = controls.request, self._feed.points(), self._wanted_view()
        serial = points[-1].serial if points else None
        due, stepped = [], False
        if view != self._view:
            wait_s = self.chart.busy_for_s(_DRAG_PATIENCE_S)
        elif serial != self._serial and self.revisited is None and points[-1].request == request:
            frame_s = _STEP_FRAME_S[self.shown.run.facts.hardware.device] if self.shown else 0.0
            wait_s = max(self.chart.busy_for_s(_STEP_PATIENCE_S), self._chart_at + frame_s - time.monotonic())
        else:
            wait_s = None
        if wait_s is not None and wait_s > 0:
            due.append(wait_s)
        elif wait_s is not None:
            stepped = view == self._view
            if not stepped:  # the small charts keep out of the way of a drag and its answer
                self._trends_at = max(self._trends_at, time.monotonic() - _TRENDS_FRAME_S + _TRENDS_AFTER_CHANGE_S)
            self._paint_chart(request)
            self._view, self._serial, self._chart_at = view, serial, time.monotonic()
        if (wait_s := self.chart.busy_for_s(_DRAG_PATIENCE_S)) > 0 and not stepped:
            return min([wait_s, *due])  # texts would only delay the chart's frame
        self._paint_texts()

        if (request, serial) != self._trends_state:
            wait_s = self._trends_at + _TRENDS_FRAME_S - time.monotonic()
            # While steps stream, both charts are drawn together, and so disturb one step and not two.
            streaming = stream and stream.running
            if wait_s <= 0 and (stepped or not streaming):
                self._paint_trends(request)
                self._trends_state, self._trends_at = (request, serial), time.monotonic()
            elif not streaming:
                due.append(wait_s)
        return min(due, default=None)

    def _paint_chart(self, request: Request) -> None:
        panel, self._refusal = self._feed.panel(self.revisited, request), ""
        if not panel and (predicted := self._predict(request)):
            panel, self._forecast = Panel(predicted, 0), (request, predicted.medians["step_ms"])
        # With nothing to predict from, the last step stays, under its own label.
        if not (panel := panel or self.shown):
            return
        if self.shown and panel.run.facts.buckets != self.shown.run.facts.buckets:
            self.details.value = ""
        self.shown = panel
        panels = [panel, *([self.pinned._replace(prefix="pinned: ")] if self.pinned else [])]
        self._drawing = drawing = gantt.draw(panels, self._axis_ms(request, panels))
        self._panels = panels
        self.chart.show_frame([drawing.columns(trace) for trace in gantt.TRACES], drawing.layout)
        forecast = self._forecast[1] if self._forecast[0] == request and self.revisited is None else None
        self._tiles = texts.tiles(panel.run, forecast, self.pinned and self.pinned.run)
        self._controls.fit_to_model(sum(parameter.nbytes for parameter in panel.run.facts.parameters) / MIB)

    def _axis_ms(self, request: Request, panels: list[Panel]) -> float:
        """The axis holds still while only the bucket size changes, unless a step would not fit."""
        context, axis_ms = self._axis
        run = panels[0].run
        needed_ms = max(map(gantt.length_ms, panels))
        if context != request.context or needed_ms > axis_ms:
            axis_ms = 0.0
        if run.facts.origin != "predicted" and (not axis_ms or len(run.step_numbers) >= _STEADY_STEPS):
            if self._predictor_context != request.context:
                self._refresh_predictor(request)
            needed_ms = max(needed_ms, *self._curve(request, 2).values(), 0.0)
            if needed_ms < axis_ms * _AXIS_LEAST_USE:  # it was sized for a slow first step
                axis_ms = 0.0
        self._axis = request.context, axis_ms or needed_ms * _AXIS_HEADROOM
        return self._axis[1]

    def _refresh_predictor(self, request: Request) -> Predictor | None:
        basis = self._feed.basis(request)
        if not (basis and self._predictor and self._predictor.run is basis):
            try:
                self._predictor = Predictor(basis) if basis else None
            except ValueError as refusal:
                self._predictor, self._refusal = None, str(refusal)
        self._predictor_context = request.context
        return self._predictor

    def _predict(self, request: Request) -> Timeline | None:
        fresh = self._predictor and self._predictor_context == request.context
        if not (predictor := self._predictor if fresh else self._refresh_predictor(request)):
            return None
        try:
            return predictor.timeline(predictor.like(request.settings), request.world_size)
        except ValueError as refusal:
            self._refusal = str(refusal)
            return None

    def _curve(self, request: Request, count: int) -> dict[float, float]:
        if not (predictor := self._predictor):
            return {}
        try:
            settings = predictor.like(request.settings)
            caps = uniform_caps(predictor.run.facts.parameters, count)
            return {cap: predictor.step_ms(settings.changed(bucket_cap_mb=cap), request.world_size) for cap in caps}
        except ValueError:
            return {}

    def _paint_trends(self, request: Request) -> None:
        points = self._feed.points()
        self._medians |= medians_by_request(points, RECENT_STEPS if self._stream else len(points))
        while len(self._medians) > WINDOW:
            self._medians.popitem(last=False)
        self._refresh_predictor(request)
        traces, self._serials = trends.frame(request, self._curve(request, 40), self._medians, trends.thinned(points))
        self.trends.show_frame(traces, {})

    def _paint_texts(self) -> None:
        stream, self.tiles.value = self._stream, self._tiles
        tuning = stream.tuning.sentences()[:-1] if stream and stream.tuning else []
        status = stream.status if stream else self._refusal
        self.status.value = texts.paragraphs([self._controls.problem or status])
        notes = self.shown.run.notes if self.shown else []
        on_cpu = stream and self.shown and self.shown.run.facts.hardware.device == "cpu"
        self.notes.value = texts.paragraphs([*notes, *tuning, _SHARED_CORES if on_cpu else ""])
        if stream and not self.fault:
            self.output.value = texts.failure(stream.error) + texts.printed(list(stream.log))

    def _list_bucket(self, trace: int, point: int) -> None:
        bars = self._drawing.bars[list(gantt.TRACES)[trace]] if self._drawing else []
        if point < len(bars) and (inside := bars[point].buckets) and self._drawing:
            run = self._panels[sum(bars[point].y > top for top in self._drawing.panel_tops[1:])].run
            self.details.value = bucket_details(run, *inside, expanded=True)

    def _revisit(self, trace: int, point: int) -> None:
        if point < len(serials := self._serials.get(trace, [])):
            self.revisited = serials[point]
            self.on_revisit()
            self.wake()
