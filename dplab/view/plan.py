"""A plan as a cell's value: throughput against memory, with sliders."""

import html
from typing import Any

import ipywidgets as w
from IPython.display import display

from dplab.costs.gpus import needed_bytes
from dplab.costs.link import Link
from dplab.costs.presets import PRESETS
from dplab.search.plan import Plan
from dplab.units import GIB
from dplab.view.cells import mime_bundle
from dplab.view.charts import style
from dplab.view.tables import table

_NETWORKS = ("ethernet-10g", "ethernet-25g", "ethernet-100g", "infiniband-200g", "infiniband-400g")
_COLOURS = dict(zip(("ddp", "zero1", "zero2", "fsdp", "hsdp"), style.SERIES, strict=False))
_WIDEST = 2.0  # times the card's memory


def plan_figure(plan: Plan) -> dict[str, Any]:
    capacity, unit = plan.planner.gpu.nbytes, plan.unit
    widest = max(_WIDEST * capacity, 1.2 * needed_bytes(plan.candidates[0].peak_bytes))
    shown = [own for own in plan.candidates if needed_bytes(own.peak_bytes) <= widest]
    traces = []
    for name in sorted({own.settings["strategy"] for own in shown}):
        own = [candidate for candidate in shown if candidate.settings["strategy"] == name]
        symbols = [("diamond" if each.changes_numerics else "circle") + "-open" * bool(each.why_not) for each in own]
        traces.append({
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "x": [round(needed_bytes(each.peak_bytes) / GIB, 2) for each in own],
            "y": [round(getattr(each, f"{unit}_per_s"), 2) for each in own],
            "marker": {"color": _COLOURS.get(name, style.GREY), "size": 9, "symbol": symbols},
            "hovertext": [style.plain(each.label) for each in own],
            "hovertemplate": f"%{{hovertext}}<br>%{{y:,.3r}} {unit}/s, %{{x:.3r}} GiB<extra></extra>",
        })  # fmt: skip
    key = "◆ changes the rounding or the result, ● does not; hollow does not fit under the dashed line"
    layout = style.headed(
        style.heading(plan.title, "", f"{plan.source}. {key}"),
        height=380,
        below=80,
        left=70,
        showlegend=True,
        xaxis=style.axis("GiB needed on a GPU, with the allocator and the CUDA context", rangemode="tozero"),
        yaxis=style.axis(f"{unit} a second", rangemode="tozero"),
    )
    edge = {"x0": capacity / GIB, "x1": capacity / GIB, "yref": "paper", "y0": 0, "y1": 1}
    layout["shapes"] = [{"type": "line", "line": {"color": style.VERMILION, "dash": "dash", "width": 1}} | edge]
    return {"data": traces, "layout": layout}


def _links(own: Link | None) -> dict[str, Link | None]:
    """The plan's, and the same nodes on other networks."""
    within, node = (own.within, own.ranks_per_node) if own and own.within else (own or "nvlink-h100", 8)
    others = {
        str(PRESETS[name]): Link.two_level(within=within, between=name, ranks_per_node=node) for name in _NETWORKS
    }
    return dict(others) if own in others.values() else others | {"as given": own}


class PlanView(w.VBox):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        links = _links(plan.link)

        def slider(name: str, options: Any, value: Any) -> w.SelectionSlider:
            return w.SelectionSlider(
                description=name,
                options=options,
                value=value,
                continuous_update=False,
                style={"description_width": "initial"},
            )

        def around(value: int) -> list[int]:
            return sorted(
                {value * 2**power for power in range(5)} | {value // own for own in (2, 4, 8) if not value % own}
            )

        self.gpus = slider("GPUs", around(plan.world_size), plan.world_size)
        self.batch = slider("global batch", around(plan.global_batch_size), plan.global_batch_size)
        self.link = slider("network", links, plan.link)
        self.link.layout.width = "360px"
        self.chart, self.text = w.Output(), w.HTML()
        self.text.add_class("jp-RenderedHTMLCommon")  # JupyterLab's style for tables
        super().__init__([w.HBox([self.gpus, self.batch, self.link]), self.chart, self.text])
        for own in (self.gpus, self.batch, self.link):
            own.observe(self._show, "value")
        self._show()

    def _show(self, *_: object) -> None:
        ranks, link, batch = self.gpus.value, self.link.value, self.batch.value
        try:
            self.plan = plan = Plan(self.plan.planner, ranks, link, batch)
        except ValueError as refusal:
            self.chart.outputs, self.text.value = (), html.escape(str(refusal))
            return
        headings, *rows = plan.rows()
        self.chart.outputs = (
            {"output_type": "display_data", "data": mime_bundle(plan_figure(plan), plan), "metadata": {}},
        )
        self.text.value = table(headings, rows) + f"<p>{html.escape(plan.footnote)}</p>"


def show_plan(plan: Plan) -> None:
    display(PlanView(plan))
