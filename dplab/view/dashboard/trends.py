"""The small charts under the Gantt chart: step time by bucket size, and ranks by steps."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dplab.timeline.metrics import Floats
from dplab.timeline.timeline import Timeline
from dplab.units import format_ms
from dplab.view.charts import style

_MOST_COLUMNS, _MOST_ROWS = 100, 24
_CAP_TICKS = [digit * 10.0**power for power in range(-4, 6) for digit in (1, 3)]
_VERY_LATE = 0.3  # of the step; a fixed scale, so that a healthy job looks pale
_HEAT = [[0, "rgba(128,128,128,0.12)"], [0.25, "rgba(230,159,0,0.3)"], [1, style.VERMILION]]
_SMALL = {"size": 11}


class History(NamedTuple):
    """Measured steps, oldest first."""

    steps: Sequence[int]
    step_ms: Floats
    ranks: Sequence[int]
    lateness_ms: Floats  # [step, rank]; NaN where a step had fewer ranks
    labels: Sequence[str]  # each step's settings

    @classmethod
    def of(cls, run: Timeline) -> History:
        return cls(run.step_numbers, run.step_ms, run.ranks, run.lateness_ms, [run.label] * len(run.step_ms))


def figure(
    curve: Mapping[float, float],
    measured: Mapping[float | None, float],
    history: History | None,
    opened: int | None,
    *,
    clickable: bool = True,
) -> dict[str, Any] | None:
    """`curve` is predicted; both map a cap to the step's ms, and None is torch's default. No chart is left empty."""
    has_caps = bool(curve) or len(measured) > 1
    history = history if history and history.lateness_ms.size > 1 else None
    if not has_caps and not history:
        return None
    traces: list[dict[str, Any]] = []
    layout = style.layout(
        height=190, margin={"l": 52, "r": 12, "t": 24, "b": 38, "autoexpand": False}, annotations=[], dragmode=False
    )
    if has_caps:
        traces += _by_cap(curve, measured)
        domain = [0, 0.4 if history else 0.6]
        layout["xaxis"] = style.axis(
            "bucket size (MiB)", type="log", domain=domain, tickformat="~g", tickvals=_CAP_TICKS
        )
        layout["yaxis"] = style.axis("step (ms)", nticks=5)
        layout["legend"] = {"orientation": "h", "x": -0.03, "y": 1, "yanchor": "bottom", "font": _SMALL}
    if history:
        traces += _by_step(history, opened, layout, 0.48 * has_caps, " · click a step" * clickable)
    return {"data": traces, "layout": layout | {"showlegend": has_caps}}


def _by_cap(curve: Mapping[float, float], measured: Mapping[float | None, float]) -> list[dict[str, Any]]:
    dots = {cap: ms for cap, ms in measured.items() if cap}
    caps = [*curve, *dots]
    level = dict.fromkeys((min(caps), max(caps)), measured[None]) if None in measured and caps else {}
    kinds: list[tuple[str, Mapping[float, float], dict[str, Any]]] = [
        ("predicted", curve, {"mode": "lines", "line": {"color": style.ORANGE, "dash": "dash"}}),
        ("measured", dots, {"mode": "markers", "marker": {"color": style.BLUE, "size": 8}}),
        ("default", level, {"mode": "lines", "line": {"color": style.GREY, "dash": "dot"}}),
    ]
    return [
        {"type": "scatter", "name": name, "x": list(points), "y": list(points.values()), "hoverinfo": "text", **look}
        | {
            "hovertext": [
                f"torch default: {format_ms(ms)}, measured"
                if points is level
                else f"cap {cap:g} MiB: {format_ms(ms)}, {name}"
                for cap, ms in points.items()
            ]
        }
        for name, points, look in kinds
        if points
    ]


def _edges(count: int, most: int) -> list[int]:
    return [*range(0, count, -(-count // most)), count]


def _by_step(
    history: History, opened: int | None, layout: dict[str, Any], left: float, hint: str
) -> list[dict[str, Any]]:
    """Where steps or ranks share a dot or cell, it shows the worst of them, so no straggler is averaged away."""
    steps, step_ms, has_map = history.steps, history.step_ms, len(history.ranks) > 1
    columns = _edges(len(steps), _MOST_COLUMNS)
    slowest = [first + int(step_ms[first:end].argmax()) for first, end in pairwise(columns)]
    slowest += [steps.index(opened)] if opened in steps else []
    dots = {
        "type": "scatter",
        "mode": "markers",
        "x": [steps[row] for row in slowest],
        "y": step_ms[slowest].round(3),
        "customdata": [[steps[row], None] for row in slowest],
        "hovertext": [f"step {steps[r]}: {format_ms(step_ms[r])}<br>{style.plain(history.labels[r])}" for r in slowest],
        "marker": {
            "color": [style.BLUE if history.labels[row] == history.labels[-1] else style.GREY for row in slowest],
            "size": [11 if steps[row] == opened else 6 for row in slowest],
            "line": {"width": 0},
            "opacity": 1,
        },
        "cliponaxis": False,
        "yaxis": "y2",
    }
    x_edges = [*(steps[row] - 0.5 for row in columns[:-1]), steps[-1] + 0.5]
    whole = {"tickformat": "d"} | ({"dtick": 1} if steps[-1] - steps[0] < 8 else {})
    layout["xaxis2"] = style.axis(
        "step",
        domain=[left, 1],
        anchor="y3" if has_map else "y2",
        range=[x_edges[0], x_edges[-1]],
        showgrid=False,
        **whole,
    )
    top_ms = 1.15 * float(step_ms.max())
    layout["yaxis2"] = style.axis("ms", anchor="x2", domain=[0.68 * has_map, 1], range=[0, top_ms], nticks=3)
    traces = [dots]
    words = "step time"
    if has_map:
        very_late_ms = _VERY_LATE * float(np.median(step_ms[np.array(history.labels) == history.labels[-1]]))
        traces.append(_map(history, columns) | {"x": x_edges, "zmin": 0, "zmax": very_late_ms})
        named = _rank_ticks(history, very_late_ms)
        layout["yaxis3"] = style.axis("rank", anchor="x2", domain=[0, 0.58], showgrid=False) | {
            "range": [len(history.ranks) - 0.5, -0.5],
            "tickvals": list(named),
            "ticktext": list(named.values()),
        }
        words += (
            f', and how late each rank is (<span style="fill:{style.VERMILION}">■</span> {format_ms(very_late_ms)})'
        )
    layout["annotations"].append(style.caption([words + hint], x=left, font=_SMALL, yshift=3))
    return [trace | {"xaxis": "x2", "hoverinfo": "text", "showlegend": False} for trace in traces]


def _rank_ticks(history: History, very_late_ms: float) -> dict[int, str]:
    """The ranks at both ends and, in bold, one that is often late."""
    count, mean_ms = len(history.ranks), np.nanmean(history.lateness_ms, axis=0)
    latest = int(mean_ms.argmax())
    ticks = {latest: f"<b>{history.ranks[latest]}</b>"} if mean_ms[latest] > very_late_ms / 4 else {}
    for column in range(count) if count <= 4 else (0, count - 1, count // 2):
        if all(abs(column - other) >= count / 5 for other in ticks):
            ticks[column] = str(history.ranks[column])
    return ticks


def _map(history: History, columns: list[int]) -> dict[str, Any]:
    rows, late = _edges(len(history.ranks), _MOST_ROWS), np.nan_to_num(history.lateness_ms, nan=-1.0)
    z, places, hovers = [], [], []
    for low, high in pairwise(rows):
        worst_rank, worst_ms = low + late[:, low:high].argmax(1), late[:, low:high].max(1)
        worst = [first + int(worst_ms[first:end].argmax()) for first, end in pairwise(columns)]
        cells = [(history.steps[row], history.ranks[worst_rank[row]], float(worst_ms[row])) for row in worst]
        z.append([round(ms, 3) if ms >= 0 else None for *_, ms in cells])
        places.append([cell[:2] for cell in cells])
        hovers.append(
            [f"step {step}, rank {rank}: {format_ms(ms)} longer than the median rank" for step, rank, ms in cells]
        )
    return {
        "type": "heatmap",
        "y": [edge - 0.5 for edge in rows],
        "z": z,
        "customdata": places,
        "hovertext": hovers,
        "hoverongaps": False,
        "colorscale": _HEAT,
        "showscale": False,
        "yaxis": "y3",
    }
