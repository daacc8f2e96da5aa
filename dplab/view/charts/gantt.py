"""The Gantt chart. Static figures and the dashboard's are both made of what `draw` returns."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import plotly.graph_objects as go

from dplab.timeline.naming import told_apart
from dplab.timeline.timeline import Timeline, format_overlap
from dplab.units import format_ms, plural
from dplab.view.charts import legend, style
from dplab.view.charts.bars import Bar, bars
from dplab.view.charts.lanes import lanes
from dplab.view.charts.memory_lane import add_memory_lane

LEFT_PX, _BELOW_PX, _LEGEND_PX = 124, 40, 24
_DENSE_BARS, _DENSE_SHARE_OF_AXIS = 30, 0.008


class Panel(NamedTuple):
    run: Timeline
    step: int
    title: str = ""  # if not the run's label
    rank: int | None = None  # one to draw, however many there are


class Drawing(NamedTuple):
    figure: dict[str, Any]
    # For each trace and each of its bars: its panel, then the buckets that it fills or carries.
    links: list[list[list[int]]]

    @property
    def kinds(self) -> list[str]:
        return [trace["name"] for trace in self.figure["data"] if trace["x"]]


def length_ms(panel: Panel) -> float:
    steps = panel.run.tables.only(panel.step).steps
    return float(steps["end_ms"].max() - steps["start_ms"].min())


def draw(panels: Sequence[Panel], axis_ms: float) -> Drawing:
    steps = [panel.run.tables.only(panel.step) for panel in panels]
    drawn_ranks = [lanes(panel.run, step, panel.rank) for panel, step in zip(panels, steps, strict=True)]
    lane_px = 27 if sum(own.height for ranks in drawn_ranks for own in ranks) < 14 else 21
    by_kind: dict[str, list[Bar]] = {name: [] for name in legend.KINDS}
    links: dict[str, list[list[int]]] = {name: [] for name in legend.KINDS}
    ticks: dict[float, str] = {}
    headings, y = [], 0.0
    for number, (panel, step, ranks) in enumerate(zip(panels, steps, drawn_ranks, strict=True)):
        lines = _heading(panel)
        y += (style.LINE_PX * len(lines) + 4) / lane_px
        headings.append(style.caption(lines, y=y, yref="y", xshift=-LEFT_PX))
        tops = {}
        for own in ranks:
            tops[own], y = y, y + own.height
            ticks |= {tops[own] + place: label for place, label in own.labels(panel.run.world_size, step)}
        for bar in bars(panel.run, step, tops, axis_ms):
            by_kind[bar.kind].append(bar)
            links[bar.kind].append([number, *bar.buckets])
    layout = style.layout(
        barmode="overlay",
        showlegend=False,
        annotations=headings,
        height=round(y * lane_px) + _BELOW_PX,
        margin={"l": LEFT_PX, "r": 12, "t": 0, "b": _BELOW_PX, "autoexpand": False},
        xaxis=style.axis("ms since the step began", range=[0, axis_ms], **style.TICKS_IN_PAGE_INK),
        yaxis={"showgrid": False, "zeroline": False, "fixedrange": True, "ticksuffix": " ", "range": [y, 0]}
        | {"tickvals": list(ticks), "ticktext": list(map(style.in_page_ink, ticks.values()))},
    )
    traces = [_trace(name, own, axis_ms, lane_px) for name, own in by_kind.items()]
    return Drawing({"data": traces, "layout": layout}, list(links.values()))


def _trace(name: str, own: list[Bar], axis_ms: float, lane_px: int) -> dict[str, Any]:
    lengths = [round(float(bar.end_ms - bar.start_ms), 5) for bar in own]
    dense = len(own) > _DENSE_BARS and median(lengths) < _DENSE_SHARE_OF_AXIS * axis_ms
    return {
        "type": "bar",
        "name": name,
        "orientation": "h",
        "base": [round(float(bar.start_ms), 5) for bar in own],
        "x": lengths,
        "y": [round(bar.y, 3) for bar in own],
        "width": [bar.height for bar in own],
        "text": [bar.texts[0] if bar.texts and bar.height * lane_px > 9 else "" for bar in own],
        "hovertext": [bar.hover for bar in own],
        "marker": legend.KINDS[name].marker(dense=dense),
        "textposition": "inside",
        "insidetextanchor": "middle",
        "constraintext": "none",
        "textangle": 0,
        "textfont": {"color": legend.KINDS[name].ink, "size": 11},
        "hoverinfo": "text",
    }


def _heading(panel: Panel) -> list[str]:
    run = panel.run
    row = run.step_numbers.index(panel.step)
    own = {name: column[row] for name, column in run.per_step.items()}
    which = "step" if run.facts.origin == "predicted" else f"step {panel.step}"
    length = f"{format_ms(run.wall_ms[row])} with its pauses" if run.paused[row] else format_ms(own["step_ms"])
    numbers = f"{which}: {length}" + f", {format_overlap(own)}" * bool(run.traced[row])
    buckets = f"{plural(len(run.facts.buckets), 'bucket')} · " * bool(run.facts.buckets)
    return style.heading(
        panel.title or run.label, buckets + numbers, "; ".join(filter(None, [run.source, run.tracing_note(panel.step)]))
    )


def gantt(*timelines: Timeline, step: int | None = None) -> go.Figure:
    """One step of each Timeline, on one time axis. By default, each one's step of median length."""
    if not timelines or not all(isinstance(run, Timeline) for run in timelines):
        given = ", ".join(type(run).__name__ for run in timelines) or "nothing"
        raise TypeError(f"gantt got {given}; pass one or more Timelines, as in gantt(a, b) or gantt(*runs).")
    for run in timelines:
        if step is not None and step not in run.step_numbers:
            raise ValueError(f"step={step!r} is not in the run; pass {run.step_numbers[0]} to {run.step_numbers[-1]}.")
    return go.Figure(static_figure(timelines, step))


def static_figure(timelines: Sequence[Timeline], step: int | None = None, names: Sequence[str] = ()) -> dict[str, Any]:
    titles = told_apart([run.label for run in timelines], names=names or [run.name for run in timelines])
    panels = [
        Panel(run, run.typical_step if step is None else step, title)
        for run, title in zip(timelines, titles, strict=True)
    ]
    drawing = draw(panels, 1.01 * max(map(length_ms, panels)))
    kinds = drawing.kinds
    if len(timelines) == 1 and (course := timelines[0].facts.memory_over_time) and timelines[0].facts.uncertainty:
        add_memory_lane(drawing.figure, course, timelines[0].facts.hardware.device_bytes)
    lines, layout = style.wrapped(_footnotes(timelines, titles)), drawing.figure["layout"]
    layout["annotations"] += [
        style.caption(lines, y=0, yanchor="top", xshift=-LEFT_PX, yshift=-_BELOW_PX - _LEGEND_PX),
        *legend.annotations(kinds, left=LEFT_PX, below=_BELOW_PX),
    ]
    footer_px = _LEGEND_PX + style.LINE_PX * len(lines) + 6
    layout["margin"] |= {"t": style.TOOLBAR_PX, "b": _BELOW_PX + footer_px}
    layout["height"] += style.TOOLBAR_PX + footer_px
    return drawing.figure


def _footnotes(timelines: Sequence[Timeline], titles: list[str]) -> list[str]:
    if len(timelines) == 1:
        return [timelines[0].headline, timelines[0].account * bool(timelines[0].facts.uncertainty), *timelines[0].notes]
    notes = [run.facts.all_notes for run in timelines]
    common = [note for note in notes[0] if all(note in own for own in notes)]
    return common + [
        f"{title}: {note}" for title, own in zip(titles, notes, strict=True) for note in own if note not in common
    ]
