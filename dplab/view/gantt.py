"""The Gantt chart. Static figures and the dashboard's are both made of what `draw` returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from dplab.core.timeline import Timeline
from dplab.core.units import format_ms, plural
from dplab.view import style
from dplab.view.bars import RANK_HEIGHT, Bar, bars, lanes

_EDGE = {"line": {"color": "rgba(60,60,60,0.75)", "width": 0.6}}
_STRIPES = {"shape": "/", "fgcolor": style.VERMILION, "bgcolor": "#FBE3D5", "size": 6, "solidity": 0.45}
_DOTS = {"shape": ".", "fgcolor": "#6B6410", "bgcolor": style.YELLOW, "size": 5, "solidity": 0.12}
# Each trace's marker and the colour of its text, in drawing order.
TRACES: dict[str, tuple[dict[str, Any], str]] = {
    "data": ({"color": style.GREY}, "black"),
    "forward": ({"color": style.SKY}, "black"),
    "backward": ({"color": style.BLUE}, "white"),
    "copy_out": ({"color": style.PURPLE}, "black"),
    "optimizer": ({"color": style.GREEN}, "white"),
    "exposed": ({"color": style.VERMILION, "pattern": _STRIPES}, "black"),
    "queued": ({"color": "rgba(128,128,128,0.55)"}, "black"),
    "peer wait": ({"color": style.YELLOW, "pattern": _DOTS} | _EDGE, "black"),
    "other transfer": ({"color": "#F5D9A0"} | _EDGE, "black"),  # weights, buffers, statistics
    "transfer": ({"color": style.ORANGE} | _EDGE, "black"),
}
_HEADING_PX, _LINE_PX = 42, 17
_MARGIN: dict[str, Any] = {
    "l": style.LANE_LABELS_PX,
    "r": 12,
    "t": 46,
    "b": 42,
    "autoexpand": False,
}  # the top has room for a legend of two rows


class Panel(NamedTuple):
    run: Timeline
    step: int
    prefix: str = ""


class Drawing(NamedTuple):
    """Everything that changes from one frame to the next."""

    bars: dict[str, list[Bar]]
    layout: dict[str, Any]  # by dotted path
    panel_tops: list[float]

    def columns(self, trace: str) -> dict[str, Any]:
        own = self.bars[trace]
        start, end, y, height = np.array([bar[1:5] for bar in own], np.float64).reshape(-1, 4).T
        numbers = {"base": start, "x": end - start, "y": y, "width": height}
        # float32 arrays travel to the browser as binary.
        columns: dict[str, Any] = {name: values.astype(np.float32) for name, values in numbers.items()}
        return columns | {"text": [bar.text for bar in own], "hovertext": [bar.hover for bar in own]}


def length_ms(panel: Panel) -> float:
    steps = panel.run.tables.only(panel.step).steps
    return float(steps["end_ms"].max() - steps["start_ms"].min())


def draw(panels: Sequence[Panel], axis_ms: float) -> Drawing:
    steps = [panel.run.tables.only(panel.step) for panel in panels]
    drawn_ranks = [lanes(panel.run, step) for panel, step in zip(panels, steps, strict=True)]
    lane_px = 30 if sum(map(len, drawn_ranks)) <= 4 else 21
    by_trace: dict[str, list[Bar]] = {trace: [] for trace in TRACES}
    ticks: dict[float, str] = {}
    headings, y = [], 0.0
    for panel, step, ranks in zip(panels, steps, drawn_ranks, strict=True):
        y += _HEADING_PX / lane_px
        headings.append(style.caption(_heading(panel), y=y, yref="y"))
        tops = {rank: y + position * RANK_HEIGHT for position, rank in enumerate(ranks)}
        for rank, (name, aside) in ranks.items():
            ticks |= {tops[rank] + 0.5: f"<b>{name}</b> compute", tops[rank] + 1.6: f"{aside} comm"}
        for bar in bars(panel.run, step, tops, axis_ms):
            by_trace[bar.trace].append(bar)
        y += len(ranks) * RANK_HEIGHT
    layout = {
        "annotations": headings,
        "height": round(y * lane_px) + _MARGIN["t"] + _MARGIN["b"],
        "xaxis.range": [0, axis_ms],
        "yaxis.range": [y, 0],
        "yaxis.tickvals": list(ticks),
        "yaxis.ticktext": list(ticks.values()),
    }
    return Drawing(by_trace, layout, [heading["y"] for heading in headings])


def _heading(panel: Panel) -> str:
    run = panel.run
    row = run.step_numbers.index(panel.step)
    step_ms, exposed_ms, overlap = (run.per_step[name][row] for name in ("step_ms", "exposed_ms", "overlap"))
    numbers = f"{format_ms(step_ms)}, exposed {format_ms(exposed_ms)}, overlap {overlap:.0%}"
    which = f"step {panel.step}" if len(run.step_numbers) > 1 or panel.step else "step"
    title = f"<b>{panel.prefix}{style.plain(run.label)}</b>"
    title += f" · {plural(len(run.facts.buckets), 'bucket')}" * bool(run.facts.buckets)
    return f"{title} · {which}: {numbers}<br>{style.plain(run.source)}"


def empty_figure() -> dict[str, Any]:
    traces = [
        {
            "type": "bar",
            "name": name.replace("_", "-"),
            "orientation": "h",
            "marker": marker,
            "textposition": "inside",
            "insidetextanchor": "middle",
            "constraintext": "none",
            "textangle": 0,
            "textfont": {"color": ink, "size": 11},
            "hoverinfo": "text",
        }
        for name, (marker, ink) in TRACES.items()
    ]
    layout = style.layout(
        barmode="overlay",
        margin=_MARGIN,
        legend={"orientation": "h", "x": 0, "y": 0.999, "yref": "container", "yanchor": "top", "font": {"size": 11}},
        xaxis=style.axis("ms since the step began"),
        yaxis={"showgrid": False, "zeroline": False, "fixedrange": True, "ticksuffix": " "},
    )
    return {"data": traces, "layout": layout}


def gantt(*timelines: Timeline, step: int | None = None) -> go.Figure:
    """One step of each Timeline, on one time axis. By default, each one's step of median length."""
    if not timelines or not all(isinstance(run, Timeline) for run in timelines):
        given = ", ".join(type(run).__name__ for run in timelines) or "nothing"
        raise TypeError(f"gantt got {given}; pass one or more Timelines, as in gantt(a, b) or gantt(*runs).")
    for run in timelines:
        if step is not None and step not in run.step_numbers:
            raise ValueError(f"step={step!r} is not in the run; pass {run.step_numbers[0]} to {run.step_numbers[-1]}.")
    return go.Figure(static_figure(timelines, step))


def static_figure(timelines: Sequence[Timeline], step: int | None = None) -> dict[str, Any]:
    panels = [Panel(run, run.typical_step if step is None else step) for run in timelines]
    drawing = draw(panels, 1.01 * max(map(length_ms, panels)))

    figure = empty_figure()
    for trace, name in zip(figure["data"], TRACES, strict=True):
        trace.update(drawing.columns(name))
    layout = figure["layout"]
    for path, value in drawing.layout.items():
        parent, _, key = path.rpartition(".")
        (layout[parent] if parent else layout)[key] = value
    lines = style.wrapped(_footnotes(timelines))
    layout["annotations"].append(style.caption("<br>".join(lines), y=0, yanchor="top", yshift=-_MARGIN["b"] - 4))
    layout["margin"] = _MARGIN | {"b": _MARGIN["b"] + _LINE_PX * len(lines) + 10}
    layout["height"] += _LINE_PX * len(lines) + 10
    return figure


def _footnotes(timelines: Sequence[Timeline]) -> list[str]:
    if len(timelines) == 1:
        return [timelines[0].headline, *timelines[0].notes]
    notes = [(*run.facts.notes, *run.facts.assumptions) for run in timelines]
    common = [note for note in notes[0] if all(note in own for own in notes)]
    return common + [
        f"{run.label}: {note}" for run, own in zip(timelines, notes, strict=True) for note in own if note not in common
    ]
