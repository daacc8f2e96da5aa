"""The dashboard's inputs, and the request that they spell."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as w

from dplab.config.settings import DEFAULT_CAPS_MB
from dplab.costs.link import Link
from dplab.costs.presets import PRESETS
from dplab.runtime.controller.background import Request
from dplab.search.bucket_search import SMALLEST_CAP_MB
from dplab.simulation.simulator import MODELLED
from dplab.view.dashboard.forecasts import NOTCH, notch_of, notches, round_cap

_SLOW_LINKS = tuple(Link(gbps=gbps, latency_us=50) for gbps in (5, 2.5, 1.5, 0.5))
_SWITCHES = (
    "split_embeddings",
    "fused_optimizer",
    "gradient_as_bucket_view",
    "find_unused_parameters",
    "static_graph",
    "no_sync",
    "sync_batch_norm",
)
_HALVES = {"off": None, "bf16": "bf16", "fp16": "fp16"}


def _dropdown(label: str, options: Mapping[str, Any], most_px: int = 240) -> w.Dropdown:
    return w.Dropdown(
        description=label,
        options=list(options.items()),
        style={"description_width": "initial"},
        layout={"width": "auto", "max_width": f"{most_px}px", "margin": "2px 10px 2px 0"},
    )


def _choose(widget: w.Dropdown | w.Checkbox, value: Any, suffix: str = "") -> None:
    """A value that is not among the options is added."""
    if not isinstance(widget, w.Dropdown):
        widget.value = value
        return
    if value not in [option for _, option in widget.options]:
        widget.options = [*widget.options, (f"{value}{suffix}", value)]
    widget.value = value  # a new value of None would clear the index, so that comes second
    widget.index = [option for _, option in widget.options].index(value)


def _checkbox(label: str) -> w.Checkbox:
    return w.Checkbox(description=label, indent=False, layout={"width": "auto", "margin": "2px 14px 2px 0"})


def disable(widget: w.Widget, reason: str, otherwise: str = "") -> None:
    """With no reason, enable it."""
    widget.disabled, widget.tooltip = bool(reason), reason or otherwise or None


def row(children: Sequence[w.Widget], place: str) -> w.HBox:
    box = w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})
    return box.add_class(f"dplab-{place}")


class Controls:
    """Holds the request as the truth; the widgets only edit it. `live` is False for a saved run."""

    def __init__(
        self,
        request: Request,
        workloads: Mapping[str, Any],
        ranks: Sequence[int],
        strategies: Iterable[str],
        *,
        live: bool,
    ) -> None:
        self.request = request
        self.refusal = ""
        self.on_change: Callable[[bool], None] = lambda dragging: None
        self.check: Callable[[Request], object] = lambda request: None  # raises ValueError to refuse
        self.lock = threading.RLock()  # the kernel's thread and the dashboard's own both move the controls
        self._workloads = workloads
        self._emulated = ", emulated" * live
        self._muted = False
        self._placed: int | None = None
        self._set_aside: dict[str, Any] = {}  # settings that the strategy lacks, for when it has them again
        self._whole_bytes = 0
        self._frozen = self._slider_frozen = ""

        links: dict[str, Link | None] = {"real": None}
        links |= {f"{link}{self._emulated}": link for link in (*PRESETS.values(), *_SLOW_LINKS)}
        self.model = _dropdown("model", {name: name for name in workloads}, 160)
        self.ranks = _dropdown("ranks", {f"{count:,}": count for count in ranks})
        self.slider = w.FloatLogSlider(
            min=math.log10(SMALLEST_CAP_MB),
            max=4,
            step=NOTCH,
            description="bucket size",
            readout=False,
            style={"description_width": "initial"},
            layout={"width": "auto", "margin": "2px 4px 2px 0"},
        ).add_class("dplab-slider")
        self.default = _checkbox("torch default")
        self.inputs: dict[str, Any] = {
            "strategy": _dropdown("strategy", {name: name for name in strategies}, 185),
            "link": _dropdown("link", links, 195),
            "accumulate": _dropdown("accumulate", {str(count): count for count in (1, 2, 4, 8, 16)}),
            "gradient_dtype": _dropdown("gradient_dtype", _HALVES),
            "powersgd_rank": _dropdown("powersgd_rank", {"off": None, "1": 1, "4": 4}),
            "all_reduce": _dropdown("all_reduce", {name: name for name in ("backend", "ring", "tree")}),
            "autocast": _dropdown("autocast", _HALVES),
            "compile": _dropdown("compile", {"off": None, "inductor": "inductor"}),
            **{name: _checkbox(name) for name in _SWITCHES},
        }
        for name in () if live else self.inputs.keys() - MODELLED:
            self.inputs.pop(name).close()
        self.top = [*[self.model] * live, self.inputs["strategy"], self.ranks, self.inputs["link"]]
        self.more = row([widget for widget in self.inputs.values() if widget not in self.top], "more")
        self.more.layout.display = "none"
        unfold = w.ToggleButton(description="more settings", layout={"width": "auto"})
        unfold.observe(lambda change: setattr(self.more.layout, "display", "flex" if change.new else "none"), "value")
        self.beside = row([self.default, unfold], "beside")
        self.show(request)

        edits: dict[w.Widget, Callable[[Any], Request | None]]
        edits = {self.slider: self._slid, self.default: self._ticked, self.model: self._model, self.ranks: self._ranks}
        edits |= {widget: partial(self._setting, name) for name, widget in self.inputs.items()}
        for widget, edit in edits.items():
            widget.observe(partial(self._on_input, edit), "value")

    def show(self, request: Request, refusal: str = "") -> None:
        """Move the controls to `request`, without taking that for the user's doing."""
        with self.lock:
            self.request, self.refusal, self._muted = request, refusal, True
            settings, slider = request.settings, self.slider
            if self._workloads:
                _choose(self.model, request.workload)
            _choose(self.ranks, request.world_size)
            disable(self.ranks, self._frozen)
            for name, widget in self.inputs.items():
                _choose(widget, getattr(settings, name), self._emulated * (name == "link"))
                disable(widget, self._frozen or f"{settings.strategy} has no {name}." * (name in settings.spec.lacking))
            fixed = f"{settings.strategy} cuts its own buckets." * (not settings.can_change_buckets)
            for widget in (slider, self.default):
                disable(widget, self._frozen or self._slider_frozen or fixed)
            with slider.hold_sync():
                if self._whole_bytes:
                    positions = notches(self._whole_bytes, settings)
                    slider.min = -12
                    slider.max, slider.min = positions[-1] * NOTCH, positions[0] * NOTCH
                if not fixed:
                    slider.value = max(settings.caps_mb[-1], 10**slider.min)
            self._placed = notch_of(slider.value)
            self.default.value = not (fixed or self._slider_frozen) and settings.caps_mb is DEFAULT_CAPS_MB
            self._muted = False

    def limit(self, whole_bytes: int, frozen: str = "", slider_frozen: str = "") -> None:
        """Fit the slider to the model. The reasons, if any, that nothing can be changed, or the slider cannot."""
        with self.lock:
            if (whole_bytes, frozen, slider_frozen) != (self._whole_bytes, self._frozen, self._slider_frozen):
                self._whole_bytes, self._frozen, self._slider_frozen = whole_bytes, frozen, slider_frozen
                self.show(self.request, self.refusal)

    def _on_input(self, edit: Callable[[Any], Request | None], change: Any) -> None:
        dragging = change.owner is self.slider
        with self.lock:
            if self._muted:
                return
            try:
                if not (request := edit(change.new)):
                    return
                self.check(request)
            except ValueError as error:
                self.show(self.request, str(error))
            else:
                old = self.request.settings
                self._set_aside |= {name: getattr(old, name) for name in old.spec.own_settings}
                if dragging:  # moving the handle from here would pull it from under the pointer
                    self.request, self.refusal, self._placed, self._muted = request, "", None, True
                    self.default.value = self._muted = False
                else:
                    self.show(request)
        self.on_change(dragging)

    def _with(self, **changes: Any) -> Request:
        return replace(self.request, settings=self.request.settings.changed(**changes))

    def _slid(self, cap_mb: float) -> Request | None:
        # The browser answers a move of ours with the nearest notch; that is no drag.
        echo = self._placed is not None and math.isclose(cap_mb, 10 ** (self._placed * NOTCH), rel_tol=1e-4)
        return None if echo else self._with(bucket_cap_mb=round_cap(cap_mb))

    def _ticked(self, default: bool) -> Request:
        return self._with(bucket_cap_mb=None if default else round_cap(self.slider.value))

    def _model(self, name: str) -> Request:
        return replace(self.request, workload=name, pickled=self._workloads[name])

    def _ranks(self, count: int) -> Request:
        return replace(self.request, world_size=count)

    def _setting(self, name: str, value: Any) -> Request:
        if name != "strategy":
            return self._with(**{name: value})
        old = self.request.settings
        new = old.under(value)
        regained = (old.spec.lacking - new.spec.lacking) & self._set_aside.keys()
        return replace(self.request, settings=new.changed(**{own: self._set_aside[own] for own in regained}))
