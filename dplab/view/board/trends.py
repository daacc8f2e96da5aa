"""The two small charts under the Gantt chart: step time by bucket size, and by step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dplab.control.stream import Request
from dplab.core.units import format_ms
from dplab.view import style
from dplab.view.board.feeds import Point

HISTORY_TRACES = (3, 4)
_MOST_POINTS = 500
_CAP_TICKS = [digit * 10.0**power for power in range(-4, 6) for digit in (1, 3)]


def empty_figure() -> dict[str, Any]:
    common = {"type": "scatter", "hoverinfo": "text", "x": [], "y": []}
    history = common | {"mode": "markers", "xaxis": "x2", "yaxis": "y2", "showlegend": False}
    traces = [
        common | {"name": "predicted", "mode": "lines", "line": {"color": style.ORANGE, "dash": "dash"}},
        common | {"name": "measured", "mode": "markers", "marker": {"color": style.BLUE, "size": 8}},
        common | {"name": "torch default, measured", "mode": "lines", "line": {"color": style.GREY, "dash": "dot"}},
        history | {"marker": {"color": style.GREY, "size": 5}},
        history | {"marker": {"color": style.BLUE, "size": 6}},
    ]
    layout = style.layout(
        height=215,
        margin={"l": style.LANE_LABELS_PX, "r": 12, "t": 28, "b": 40},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "font": {"size": 11}},
        annotations=[style.caption("measured steps: click one to revisit it", x=0.56, font={"size": 11}, yshift=4)],
        xaxis=style.axis("bucket size (MiB)", type="log", domain=[0, 0.48], tickformat="~g", tickvals=_CAP_TICKS),
        yaxis=style.axis("step (ms)"),
        xaxis2=style.axis("step", domain=[0.56, 1], anchor="y2"),
        yaxis2=style.axis("", anchor="x2", rangemode="tozero"),
    )
    return {"data": traces, "layout": layout}


def thinned(points: list[Point]) -> list[Point]:
    """Of a long run, the slowest step of each stretch, since those are the ones to look at."""
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    return [max(points[first : first + size], key=lambda p: p.step_ms) for first in range(0, len(points), size)]


def frame(
    request: Request, curve: Mapping[float, float], measured: Mapping[Request, float], points: list[Point]
) -> tuple[list[dict[str, Any]], dict[int, list[int]]]:
    """The traces' columns, and for each trace of the history its points' serials."""
    comparable = {own.settings: ms for own, ms in measured.items() if own.context == request.context}
    dots = {settings.bucket_cap_mb: ms for settings, ms in comparable.items() if settings.bucket_cap_mb}
    default_ms, caps = comparable.get(request.context.settings), [*curve, *dots]
    level = dict.fromkeys((min(caps), max(caps)), default_ms) if default_ms and caps else {}
    traces = [
        _columns(curve, [f"cap {cap:g} MiB: {format_ms(ms)}, predicted" for cap, ms in curve.items()]),
        _columns(dots, [f"cap {cap:g} MiB: {format_ms(ms)}, measured" for cap, ms in dots.items()]),
        _columns(level, [f"torch default: {format_ms(ms)}, measured" for ms in level.values()]),
    ]
    labels = {id(p.request): p.request for p in points}
    names = {key: style.plain(f"{own.workload}: {own.settings.describe()}") for key, own in labels.items()}
    current = {key for key, own in labels.items() if own == request}
    serials = {}
    for trace, wanted in zip(HISTORY_TRACES, (False, True), strict=True):
        own = [point for point in points if (id(point.request) in current) == wanted]
        hovers = [f"{format_ms(point.step_ms)}<br>{names[id(point.request)]}" for point in own]
        traces.append(_columns({point.serial: point.step_ms for point in own}, hovers))
        serials[trace] = [point.serial for point in own]
    return traces, serials


def _columns(points: Mapping[Any, float], hovers: list[str]) -> dict[str, Any]:
    return {"x": np.array(list(points), np.float64), "y": np.array(list(points.values())), "hovertext": hovers}
