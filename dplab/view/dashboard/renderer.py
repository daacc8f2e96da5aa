"""The one thread that decides what the dashboard shows, and sends it to the browser."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dplab.diagnosis.diagnosis import diagnose
from dplab.runtime.controller.background import BackgroundRunner, Request
from dplab.units import format_ms
from dplab.view.charts import gantt
from dplab.view.charts.gantt import Panel
from dplab.view.dashboard import frames, texts, trends
from dplab.view.dashboard.controls import Controls
from dplab.view.dashboard.feeds import Feed, SavedFeed
from dplab.view.dashboard.forecasts import AXIS_HEADROOM, Forecasts, notch_of, step_alone_ms
from dplab.view.dashboard.widget import Channel
from dplab.view.tables import bucket_details

# Ranks on a CPU share its cores with the kernel, and often with the browser: most steps should meet no frame.
_STEP_FRAME_S = {"cpu": 1.2, "cuda": 0.3}
_TRENDS_FRAME_S = 2.0
_TRENDS_AFTER_CHANGE_S = 0.5
_RETRY_S = 2.0
_AXIS_LEAST_USE = 0.75
_STALE_ERROR, _STALE_STEPS = 0.1, 8  # predictions that miss so many measured steps by so much are made again
_SHARED_CORES = "Drawing takes time from CPU ranks; lab.run and Tune measure undisturbed."


class _View(NamedTuple):
    """What the chart should show, apart from which step. A change is drawn at once."""

    request: Request
    notch: int
    measured: bool
    job: object
    opened: Panel | None
    pinned: Panel | None


class Renderer:
    """It sends the newest state and skips those between.

    A thread, and not the kernel's event loop, because that stands still while a cell runs.
    """

    def __init__(self, feed: Feed, controls: Controls, stream: BackgroundRunner | None, channel: Channel) -> None:
        self._feed, self._controls, self._stream, self._channel = feed, controls, stream, channel
        self.shown: Panel | None = None
        self.content: frames.Content | None = None
        self.texts: dict[str, str] = {}
        self.pinned: Panel | None = None
        self.opened: Panel | None = None
        self.listed: list[int] = []  # a panel, and those of its buckets whose parameters are listed
        self.fault: Exception | None = None
        self.on_drawn: Callable[[], None] = lambda: None
        self._drawn = threading.Condition()
        self._changes = self._changes_drawn = 0
        self._wake = threading.Event()
        self._closed = False

        self._view: _View | None = None
        self._revision: object = None
        self._own_request = controls.request
        self._axis_ms = 0.0
        self._frame_at = self._trends_at = 0.0
        self._trends_state: object = None
        self._finding: tuple[object, str] = (None, "")
        self._forecasts: Forecasts | None = None
        self._forecasts_state: tuple[object, ...] = (None, None)
        self._forecasts_step = 0  # how many steps had been seen when they were made
        self._patience = _STALE_STEPS  # the steps after those, before they may count as stale
        self._preparing: Iterator[None] | None = None
        self._key = 0  # of the predictions that go with the frame
        self._held: Forecasts | None = None  # those that the browser has
        self._predicted: tuple[Request | None, float] = (None, 0.0)
        self._unpredictable = ""
        self._thread = threading.Thread(target=self._work, name="dplab-renderer", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self.wake()

    def wake(self) -> None:
        with self._drawn:
            self._changes += 1
            self._wake.set()

    def catch_up(self, timeout_s: float) -> bool:
        """Wait until the changes so far are shown. Later ones do not count, since short steps never leave a gap."""
        with self._drawn:
            changes = self._changes
            return self._drawn.wait_for(lambda: self._changes_drawn >= changes or self._closed, timeout_s)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _work(self) -> None:
        due_s: list[float] = []
        while True:
            self._wake.wait(min(due_s, default=None))
            with self._drawn:
                self._wake.clear()
                changes = self._changes
                if self._closed:
                    self._drawn.notify_all()
                    return
            try:
                due_s = self._feed.poll()
                due_s += self._draw()
                self.fault = None
            except Exception as error:  # such as a damaged recording, which a later one may replace
                self.fault, due_s = error, [_RETRY_S]
            self._write_texts()
            self.on_drawn()
            if self.fault or not self._preparing:
                with self._drawn:
                    self._changes_drawn = changes
                    self._drawn.notify_all()

    def _wanted(self) -> _View:
        feed, controls = self._feed, self._controls
        if isinstance(feed, SavedFeed):
            self._follow(feed)
        with controls.lock:
            request, notch = controls.request, notch_of(controls.slider.value)
        return _View(request, notch, feed.has_measured(request), feed.job, self.opened, self.pinned)

    def _follow(self, feed: SavedFeed) -> None:
        """A recording's settings become known with its steps, and a new job brings its own."""
        controls, new_job = self._controls, self._view and self._view.job != feed.job
        if new_job or (feed.request != self._own_request and controls.request == self._own_request):
            controls.show(feed.request)
        self.opened, self._own_request = None if new_job else self.opened, feed.request

    def _draw(self) -> list[float]:
        """Returns the seconds until each thing that was put off is due."""
        self._limit_controls()
        view, revision, now, due_s = self._wanted(), self._feed.revision, time.monotonic(), []
        if renewed := self._renew_forecasts(view):
            self._limit_controls()  # the run may have turned out to allow no prediction
        changed = view != self._view or (renewed and not view.measured)
        if changed:  # the small charts keep out of the way of a drag and its answer
            self._trends_at = max(self._trends_at, now - _TRENDS_FRAME_S + _TRENDS_AFTER_CHANGE_S)
        stepped = revision != self._revision and view.measured and not view.opened
        if stepped and not changed and self._stream and self._feed.running and self.shown:
            wait_s = self._frame_at + _STEP_FRAME_S[self.shown.run.facts.hardware.device] - now
            stepped, due_s = wait_s <= 0, [wait_s] * (wait_s > 0)
        if changed or stepped:
            self._send_frame(view)
            self._view, self._revision, self._frame_at = view, revision, now
        if self._preparing:
            self._prepare_a_little()
            return [0.0]

        if (state := (view, revision, self._held)) != self._trends_state:
            wait_s = self._trends_at + _TRENDS_FRAME_S - now
            # While steps stream, both charts are drawn together, and so disturb one step and not two.
            streaming = self._stream and self._feed.running and view.measured and self._trends_state
            if wait_s > 0:
                due_s.append(wait_s)
            elif stepped or not streaming:
                self._send_trends(view)
                self._trends_state, self._trends_at = state, now
        return due_s

    def _renew_forecasts(self, view: _View) -> bool:
        """They cost as much as fifty frames, so more steps renew them ever more seldom: at 1, 2, 8, 32 and so on."""
        request, seen = view.request, self._feed.steps_seen
        scene, maturity = (request.context, view.job, view.pinned), (seen > 0, seen.bit_length() // 2)
        unchanged = (scene, maturity) == self._forecasts_state
        if unchanged and not self._are_stale(view):
            return False
        self._patience = 2 * self._patience if unchanged else _STALE_STEPS  # new ones may miss as well
        if scene != self._forecasts_state[0]:
            self._key, self._held, self._axis_ms = self._key + 1, None, 0.0
        self._forecasts_state, self._forecasts_step = (scene, maturity), seen
        self._forecasts, self._preparing, self._unpredictable = None, None, ""
        try:
            if basis := self._feed.basis(request):
                self._forecasts = Forecasts(basis, request.settings, request.world_size)
                self._preparing = self._preparation(self._forecasts, view.pinned)
        except ValueError as refusal:
            self._unpredictable = str(refusal)
        return True

    def _are_stale(self, view: _View) -> bool:
        """As when the machine was busy during the steps that they were made from."""
        shown = self.shown
        is_due = not self._preparing and self._feed.steps_seen >= self._forecasts_step + self._patience
        if not (is_due and self._held and shown and view == self._view and view.measured and not view.opened):
            return False
        error = self._held.step_ms(view.request.settings) / shown.run.medians["step_ms"] - 1
        return len(shown.run.step_numbers) >= _STALE_STEPS and abs(error) > _STALE_ERROR

    def _preparation(self, forecasts: Forecasts, pinned: Panel | None) -> Iterator[None]:
        yield from forecasts.prepare(pinned, max(self._axis_ms, forecasts.longest_ms))
        self._channel.publish("predictions", {"key": self._key, "frames": forecasts.frames})
        self._held = forecasts

    def _prepare_a_little(self) -> None:
        for _ in self._preparing or ():
            if self._wake.is_set():
                return
        self._preparing = None

    def _limit_controls(self) -> None:
        run = self._feed.run if isinstance(self._feed, SavedFeed) else self.shown and self.shown.run
        if self._stream:
            self._controls.limit(run.facts.trained_bytes if run else 0)
        elif not run:
            self._controls.limit(0, "There is no step yet to predict from.")
        else:
            unsized = "This trace does not give each gradient's size." * (not run.facts.knows_each_gradient)
            self._controls.limit(run.facts.trained_bytes, self._unpredictable, unsized)

    def _send_frame(self, view: _View) -> None:
        request, forecasts, remark, held = view.request, self._forecasts, "", False
        panel = view.opened or (self._feed.newest() if view.measured else None)
        if not panel and forecasts:
            forecasts = self._held or forecasts
            panel = Panel(forecasts.timeline(request.settings), 0)
            self._predicted = request, panel.run.medians["step_ms"]
            held = forecasts is self._held and forecasts.caps.get(view.notch, -1) == request.settings.bucket_cap_mb
        elif not panel:  # with nothing to predict from, the last step stays, under its own label
            panel, remark = self._feed.newest(), "It is of the settings before; these have no prediction."
        elif not view.opened and self._predicted[0] == request and panel.run.facts.origin != "predicted":
            error = self._predicted[1] / panel.run.medians["step_ms"] - 1
            remark = f"The prediction was {format_ms(self._predicted[1])}, off by {error:+.1%}."
        before, self.shown = self.content, panel
        if panel:
            self._fit_axis(panel, view.pinned)
            self.content = forecasts.frames[view.notch] if held and forecasts else self._content(panel, view, remark)
            self.listed = self.listed if before and before["cut"] == self.content["cut"] else []
        frame = {
            "notch": view.notch,
            "key": self._key,
            "axis": self._axis_ms,
            "content": None if held else self.content,
        }
        self._channel.publish(
            "frame", frame | {"readout": texts.readout(request.settings, panel.run.facts if panel else None)}
        )

    def _content(self, panel: Panel, view: _View, remark: str) -> frames.Content:
        facts, forecasts = panel.run.facts, self._forecasts
        predicted = facts.origin == "predicted"
        alone_ms = forecasts.alone_ms if predicted and forecasts else step_alone_ms(panel.run)
        disturbed = self._stream and not predicted and facts.hardware.device == "cpu"
        return frames.content(panel, view.pinned, self._axis_ms, alone_ms, remark, _SHARED_CORES if disturbed else "")

    def _fit_axis(self, panel: Panel, pinned: Panel | None) -> None:
        """It holds still while only the bucket size changes, unless a step would not fit or would look small."""
        lengths = [gantt.length_ms(own) for own in (panel, pinned) if own]
        needed_ms = max(*lengths, self._forecasts.longest_ms if self._forecasts else 0.0)
        if not self._axis_ms * _AXIS_LEAST_USE <= needed_ms <= self._axis_ms:
            self._axis_ms = needed_ms * AXIS_HEADROOM

    def _send_trends(self, view: _View) -> None:
        feed, curve = self._feed, self._held.curve if self._held else {}
        opened = view.opened.step if view.opened else None
        self._channel.publish("trends", trends.figure(curve, feed.medians(view.request), feed.history(), opened))
        if view.measured and (panel := feed.newest()):
            self._finding = (view.request, view.job), next(map(str, diagnose(panel.run)), "")

    def _write_texts(self) -> None:
        stream, view, controls = self._stream, self._view, self._controls
        error = self.fault or (stream.error if stream else None)
        status, running = self._feed.status, self._feed.running
        if self.opened:
            status, running = (
                f"Holding step {self.opened.step}. Press {'Run to go on' if stream else 'Resume to go back'}.",
                False,
            )
        elif self._forecasts and not stream:
            status += " The controls show predictions."
        why_frozen = "" if stream else self._unpredictable
        found = view and view.measured and not view.opened and self._finding[0] == (view.request, view.job)
        written: dict[str, Any] = {
            "state": texts.state(status, running=running, failed=bool(error)),
            "message": texts.refusal(controls.refusal)
            + texts.failure(error)
            + texts.answer(stream.tuning if stream else None)
            + texts.paragraphs([why_frozen and f"The controls are off. {why_frozen}"]),
            "finding": texts.finding(self._finding[1] if found else ""),
            "details": self._details(),
            "cut": self.content["cut"] if self.content else "",
            "printed": texts.printed(list(stream.log)) if stream else "",
        }
        if written != self.texts:
            self.texts = written
            self._channel.publish("texts", written)

    def _details(self) -> str:
        panel = (self.shown, self.pinned)[self.listed[0]] if self.listed else None
        return bucket_details(panel.run, self.listed[1:], expanded=True) if panel else ""
