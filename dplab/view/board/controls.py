"""The dashboard's inputs, and the request that they spell."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as w

from dplab.control.stream import Request
from dplab.core.link import Link
from dplab.core.presets import PRESETS
from dplab.core.settings import DEFAULT_CAPS_MB, Settings
from dplab.core.strategies import STRATEGIES
from dplab.core.units import format_number
from dplab.simulate.planner import SMALLEST_CAP_MB, cap_range
from dplab.simulate.simulator import MODELLED

_SLOW_LINKS = tuple(Link(gbps=gbps, latency_us=50) for gbps in (5, 2.5, 1.5, 0.5))
_SWITCHES = ("gradient_as_bucket_view", "find_unused_parameters", "static_graph", "no_sync", "sync_batch_norm")
_NOTCH = 0.01  # of the slider, in powers of ten
_HALVES = {"off": None, "bf16": "bf16", "fp16": "fp16"}


def _dropdown(label: str, options: Mapping[str, Any]) -> w.Dropdown:
    return w.Dropdown(
        description=label,
        options=list(options.items()),
        style={"description_width": "initial"},
        layout={"width": "auto", "margin": "2px 12px 2px 0"},
    )


def _choose(widget: w.Dropdown | w.Checkbox, value: Any, suffix: str = "") -> None:
    """A value that is not among the options is added."""
    if not isinstance(widget, w.Dropdown):
        widget.value = value
        return
    if value not in [option for _, option in widget.options]:
        widget.options = [*widget.options, (f"{value}{suffix}", value)]
    widget.index = [option for _, option in widget.options].index(value)


def _checkbox(label: str) -> w.Checkbox:
    return w.Checkbox(description=label, indent=False, layout={"width": "auto", "margin": "2px 14px 2px 0"})


def row(children: Sequence[w.Widget]) -> w.HBox:
    return w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


class Controls:
    """Holds the request as the truth; the widgets only edit it. `live` is False for a saved run."""

    def __init__(self, request: Request, workloads: Mapping[str, Any], ranks: Sequence[int], *, live: bool) -> None:
        self.request = request
        self.problem = ""
        self.on_change: Callable[[bool], None] = lambda dragging: None
        self._workloads = workloads
        self._emulated = ", emulated" * live
        self._muted = False
        self._placed: float | None = None
        settings = request.settings

        links: dict[str, Link | None] = {"real": None}
        links |= {f"{link}{self._emulated}": link for link in (*PRESETS.values(), *_SLOW_LINKS)}
        self.model = _dropdown("model", {name: name for name in workloads})
        self.ranks = _dropdown("ranks", {f"{count:,}": count for count in ranks})
        self.slider = w.FloatLogSlider(
            settings.bucket_cap_mb or DEFAULT_CAPS_MB[-1],
            min=math.log10(SMALLEST_CAP_MB),
            max=4,
            step=_NOTCH,
            description="bucket size",
            readout=False,
            style={"description_width": "initial"},
            layout={"width": "auto", "flex": "1 1 320px", "margin": "2px 4px 2px 0"},
        )
        self.readout = w.Label(layout={"width": "130px"})
        self.default = _checkbox("torch default")
        self.inputs: dict[str, Any] = {
            "strategy": _dropdown(
                "strategy", {name: name for name, own in STRATEGIES.items() if live or own.predictable}
            ),
            "link": _dropdown("link", links),
            "accumulate": _dropdown("accumulate", {str(count): count for count in (1, 2, 4, 8, 16)}),
            "gradient_dtype": _dropdown("gradient_dtype", _HALVES),
            "powersgd_rank": _dropdown("powersgd_rank", {"off": None, "1": 1, "4": 4}),
            "all_reduce": _dropdown("all_reduce", {name: name for name in ("backend", "ring", "tree")}),
            "autocast": _dropdown("autocast", _HALVES),
            "compile": _dropdown("compile", {"off": None, "inductor": "inductor"}),
            **{name: _checkbox(name) for name in _SWITCHES},
        }
        if not live:
            self.inputs = {name: widget for name, widget in self.inputs.items() if name in MODELLED}
        self.top = [*[self.model] * live, self.inputs["strategy"], self.ranks, self.inputs["link"]]
        self.sizing = row([self.slider, self.readout, self.default])
        more = [widget for widget in self.inputs.values() if widget not in self.top]
        self.more = w.Accordion([row(more)], titles=["more settings"])
        self._whole_mb = math.inf
        self.show(request)

        for widget in (self.model, self.ranks, *self.inputs.values()):
            widget.observe(self._on_setting, "value")
        self.slider.observe(self._on_slide, "value")
        self.default.observe(self._on_default, "value")

    def show(self, request: Request) -> None:
        """Move the controls to `request`, without taking that for the user's doing."""
        self.request, settings, slider = request, request.settings, self.slider
        self._muted = True
        _choose(self.ranks, request.world_size)
        for name, widget in self.inputs.items():
            _choose(widget, getattr(settings, name), self._emulated * (name == "link"))
            widget.disabled = name in settings.traits.lacking
        slider.disabled = self.default.disabled = not settings.can_change_buckets
        with slider.hold_sync():
            if math.isfinite(self._whole_mb):  # the slider ends where one bucket takes everything
                smallest, largest = cap_range(self._whole_mb, settings)
                slider.min = -12
                slider.max = math.ceil(math.log10(largest) / _NOTCH) * _NOTCH
                slider.min = math.floor(math.log10(smallest) / _NOTCH) * _NOTCH
            if settings.bucket_cap_mb is not None:
                slider.value = max(settings.bucket_cap_mb, 10**slider.min)
        self._placed = slider.value
        self.default.value = settings.bucket_cap_mb is None and not settings.bucket_cap_mb_list
        self._muted = False
        self._label()

    def fit_to_model(self, whole_mb: float) -> None:
        if whole_mb != self._whole_mb:
            self._whole_mb = whole_mb
            self.show(self.request)

    def _label(self) -> None:
        settings = self.request.settings
        cap = settings.bucket_cap_mb
        if not settings.can_change_buckets:
            self.readout.value = "set by the strategy"
        elif cap is None:
            self.readout.value = "a size for each" if settings.bucket_cap_mb_list else "1, then 25 MiB"
        else:
            self.readout.value = f"{format_number(cap)} MiB{' (all)' if cap >= self._whole_mb else ''}"

    def _slider_cap(self) -> float:
        return max(float(f"{self.slider.value:.2g}"), self.request.settings.smallest_cap_mb)

    def _on_slide(self, _: object) -> None:
        # The browser answers a move of ours with the nearest notch; that is no drag.
        echo = self._placed is not None and abs(math.log10(self.slider.value / self._placed)) < 0.6 * _NOTCH
        if not self._muted and not echo:
            self._muted, self._placed = True, None
            self.default.value = False
            self._muted = False
            self._apply(self.request.settings.changed(bucket_cap_mb=self._slider_cap()), dragging=True)

    def _on_default(self, _: object) -> None:
        if not self._muted:
            self._apply(self.request.settings.changed(bucket_cap_mb=None if self.default.value else self._slider_cap()))

    def _on_setting(self, _: object) -> None:
        if self._muted:
            return
        try:
            settings = self.request.settings.under(self.inputs["strategy"].value)
            lacking = settings.traits.lacking
            settings = settings.changed(**{name: own.value for name, own in self.inputs.items() if name not in lacking})
        except ValueError as error:
            self.problem = f"Not applied: {error}"
        else:
            self.problem, request = "", replace(self.request, settings=settings, world_size=self.ranks.value)
            if name := self.model.value:
                request = replace(request, workload=name, parcel=self._workloads[name])
            self.show(request)
        self.on_change(False)

    def _apply(self, settings: Settings, *, dragging: bool = False) -> None:
        self.request = replace(self.request, settings=settings)
        self.on_change(dragging)
        self._label()
