"""Predicted throughput and efficiency against the number of ranks."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from dplab.costs.link import Link
from dplab.simulation.scaling import LINKS, WORLD_SIZES, scaling_table
from dplab.timeline.timeline import Timeline
from dplab.view.charts import style

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon")


def scaling(
    run: Timeline, links: Iterable[Link | str] = LINKS, world_sizes: Iterable[int] = WORLD_SIZES, **changes: Any
) -> go.Figure:
    """The chart of `scaling_table`."""
    table = scaling_table(run, links, world_sizes, **changes)
    counted = bool(table["samples_per_s"].notna().all())
    throughput = table["samples_per_s"] if counted else table["world_size"] / table["step_ms"] * 1e3
    unit = "samples/s" if counted else "batches/s"
    traces: list[go.Scatter] = []
    for (link, rows), colour, symbol in zip(table.groupby("link", sort=False), cycle(style.SERIES), cycle(_SYMBOLS)):
        common = {
            "x": rows["world_size"],
            "name": style.plain(link),
            "legendgroup": str(len(traces)),
            "line_color": colour,
            "mode": "lines+markers",
            "marker": {"size": 7, "symbol": [symbol + "-open" * beyond for beyond in rows["extrapolated"]]},
            "customdata": rows["step_ms"],
        }
        hover = "%{x} ranks, %{customdata:.4g} ms a step: "
        traces += [
            go.Scatter(y=throughput[rows.index], hovertemplate=f"{hover}%{{y:,.0f}} {unit}", **common),
            go.Scatter(
                y=rows["efficiency"],
                hovertemplate=hover + "%{y:.0%}",
                xaxis="x2",
                yaxis="y2",
                showlegend=False,
                **common,
            ),
        ]
    ranks = {"type": "log", "tickvals": sorted(set(table["world_size"]))}
    settings = run.settings.under(changes.get("strategy", run.settings.strategy)).changed(**changes)
    label = f"{run.facts.workload}: {settings.describe()}"
    source = f"predicted, for ranks as fast as {run.facts.hardware.device_name}"
    if table["extrapolated"].any():
        source += "; open markers extrapolate a link that was measured on other ranks or sizes"
    return go.Figure(
        traces,
        style.headed(
            style.heading(label, "", source),
            height=420,
            below=100,
            xaxis=style.axis("ranks", domain=[0, 0.45], **ranks),
            yaxis=style.axis(f"throughput ({unit})", type="log", dtick=1),
            xaxis2=style.axis("ranks", domain=[0.55, 1], anchor="y2", **ranks),
            yaxis2=style.axis("efficiency against one rank", anchor="x2", range=[0, 1.05], tickformat=".0%"),
        ),
    )
