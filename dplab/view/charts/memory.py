"""Stacked bars of a rank's memory."""

import re
from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from dplab import checks
from dplab.simulation.measured import scheduled_memory
from dplab.simulation.zero import zero_memory
from dplab.timeline.comparison import Comparison
from dplab.timeline.memory import PARTS
from dplab.timeline.timeline import Timeline
from dplab.units import GIB, MIB, format_number, plural
from dplab.view.charts import style
from dplab.view.charts.memory_lane import OWNER_COLOURS

_COLOURS = {part: OWNER_COLOURS[part] for part in PARTS}
_BAR_PX = 26


def memory_chart(*runs: Timeline, capacity_gb: float | None = None) -> go.Figure:
    """The fullest rank of each run: as measured, beside what its schedule says. A prediction has only that."""
    if not runs or not all(isinstance(run, Timeline) and run.facts.memory for run in runs):
        raise ValueError("Pass runs of the lab, recordings of DDP, or predictions; others have no memory by parts.")
    bars = []
    for run, name in zip(runs, map(style.plain, Comparison(*runs).labels), strict=True):
        if run.facts.origin != "predicted":
            bars.append((f"<b>{name}</b> measured", max(run.facts.memory, key=lambda own: own.total)))
            bars.append(("predicted", scheduled_memory(run.facts)))
        else:
            bars.append((f"<b>{name}</b> predicted", run.facts.memory[0]))
    large = bool(capacity_gb) or max(own.total for _, own in bars) > 2e9
    unit, size = ("GiB", GIB) if large else ("MiB", MIB)
    rows = [(label, {part: getattr(own, part) / size for part in PARTS}) for label, own in bars]
    sources = dict.fromkeys(run.source for run in runs if run.facts.origin != "predicted")
    heading = style.heading("Memory of the fullest rank", "", "; ".join(sources) or "predicted")
    gathers = any(run.settings.spec.sharder for run in runs)
    return _stacked(
        rows, heading, unit, size, capacity_gb, {"buckets": "buckets and gathered weights"} if gathers else {}
    )


def zero_chart(
    parameters: float, world_size: int, precision: str = "mixed", capacity_gb: float | None = 80
) -> go.Figure:
    """The chart of `zero_memory`, with a line at the card's capacity."""
    table = zero_memory(parameters, world_size, precision).drop(columns="total")
    heading = style.heading(
        f"{format_number(parameters / 1e9)} billion parameters on {plural(world_size, 'rank')}",
        f"{precision} precision, Adam",
        "by formula: model state only, without activations",
    )
    return _stacked([(str(stage), dict(row)) for stage, row in table.iterrows()], heading, "GB", 1e9, capacity_gb, {})


def _stacked(
    rows: Sequence[tuple[str, Mapping[str, float]]],
    heading: list[str],
    unit: str,
    unit_bytes: float,
    capacity_gb: float | None,
    renamed: Mapping[str, str],
) -> go.Figure:
    places, totals = list(range(len(rows))), [sum(parts.values()) for _, parts in rows]
    # A card that is sold as 80 GB has 80 GiB.
    capacity = 0.0 if capacity_gb is None else checks.amount("capacity_gb", capacity_gb, "GB") * GIB / unit_bytes
    hover = f"%{{x:,.3r}} {unit}"
    traces = [
        go.Bar(
            name=renamed.get(part, part),
            y=places,
            x=[own[part] for _, own in rows],
            orientation="h",
            marker_color=colour,
            hovertemplate=hover,
        )
        for part, colour in _COLOURS.items()
        if part in rows[0][1]
    ]
    ends = [
        {
            "x": total,
            "y": place,
            "text": style.in_page_ink(f" {format_number(total)}"),
            "xanchor": "left",
            "showarrow": False,
        }
        for place, total in zip(places, totals, strict=True)
    ]
    top = style.TOOLBAR_PX + style.LINE_PX * (len(heading) + 1)
    left = 16 + round(6.9 * max(len(re.sub("<.*?>", "", label)) for label, _ in rows))
    figure = go.Figure(
        traces,
        style.layout(
            barmode="stack",
            height=88 + top + _BAR_PX * len(rows),
            margin={"l": left, "r": 12, "t": top, "b": 80},
            legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "traceorder": "normal"},
            annotations=[style.caption(heading, xshift=-left, yshift=18), *ends],
            xaxis=style.axis(f"{unit} on one rank", range=[0, 1.1 * max(*totals, capacity)]),
            yaxis={
                "tickvals": places,
                "ticktext": [style.in_page_ink(f"{label} ") for label, _ in rows],
                "autorange": "reversed",
                "showgrid": False,
                "zeroline": False,
            },
        ),
    )
    if capacity:
        figure.add_vline(
            capacity,
            line={"color": style.VERMILION, "dash": "dash"},
            annotation_text=f"card: {capacity_gb:g} GiB" + f" = {format_number(capacity)} {unit}" * (unit != "GiB"),
            annotation_position="top",
        )
    return figure
