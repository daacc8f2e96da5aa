"""Loss curves, the sampler's picture, and the time to a target loss."""

import math
import time
from collections import Counter
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from IPython.display import display

from dplab.simulation.time_to_target import UNCERTAINTY
from dplab.timeline.naming import told_apart
from dplab.timeline.training import Training
from dplab.units import plural
from dplab.view.cells import mime_bundle
from dplab.view.charts import style

_AXES = {"step": "steps", "samples": "samples", "seconds": "seconds of training"}
_MOST_POINTS = 150
_FRAME_S = 1.0
_POSITIONS_SHOWN = 32


def loss_curves(*trainings: Training) -> go.Figure:
    """Training loss by step, by sample and by time. Dots are the held-out loss."""
    if not trainings or not all(isinstance(training, Training) for training in trainings):
        raise TypeError("Pass one or more results of lab.fit, as in loss_curves(a, b) or loss_curves(*trainings).")
    traces: list[go.Scatter] = []
    names = told_apart([training.label for training in trainings])
    for number, (training, colour) in enumerate(zip(trainings, cycle(style.SERIES))):
        curve, held_out = training.curve, training.evaluations
        curve = curve.groupby(curve.index // (len(curve) // _MOST_POINTS + 1)).mean()
        for panel, column in enumerate(_AXES, 1):
            common = {
                "xaxis": f"x{panel}",
                "name": style.plain(names[number]),
                "legendgroup": str(number),
                "marker_color": colour,
            }
            traces.append(go.Scatter(x=curve[column], y=curve["loss"], mode="lines", showlegend=panel == 1, **common))
            if len(held_out):
                traces.append(
                    go.Scatter(
                        x=held_out[column],
                        y=held_out["loss"],
                        mode="markers",
                        showlegend=False,
                        marker_size=5,
                        **common,
                    )
                )
    sources = "; ".join(dict.fromkeys(training.facts.source for training in trainings))
    axes: dict[str, Any] = {
        f"xaxis{panel}": style.axis(title, domain=[(panel - 1) * 0.345, panel * 0.345 - 0.035], anchor="y")
        for panel, title in enumerate(_AXES.values(), 1)
    }
    return go.Figure(
        traces,
        style.headed(
            style.heading("Training loss", "dots: loss on held-out data", sources),
            height=380,
            below=90,
            showlegend=True,
            yaxis=style.axis("loss", type="log", dtick="D2", tickformat="~g"),
            **axes,
        ),
    )


class LiveCurves:
    """Pass it to `lab.fit(..., on_progress=)`. It draws in the cell that made it; each training adds its curves."""

    def __init__(self) -> None:
        self._handle = display({"text/plain": "Waiting for the first step…"}, raw=True, display_id=True)
        self._trainings: dict[int, Training] = {}
        self._drawn_at = -math.inf

    def __call__(self, training: Training) -> None:
        self._trainings[id(training)] = training
        if self._handle and (training.timeline or time.monotonic() - self._drawn_at > _FRAME_S):
            self._handle.update(mime_bundle(loss_curves(*self._trainings.values()), training), raw=True)
            self._drawn_at = time.monotonic()


def sampler_chart(training: Training) -> go.Figure:
    """Which sample each rank took at each position of the first epochs. A star marks one that came twice."""
    rows = sorted(training.order)
    repeats = Counter((epoch, sample) for (epoch, _), own in training.order.items() for sample in own)
    samples = [training.order[row][:_POSITIONS_SHOWN] for row in rows]
    text = [
        [f"{sample}{'*' * (repeats[epoch, sample] > 1)}" for sample in own]
        for (epoch, _), own in zip(rows, samples, strict=True)
    ]
    settings = training.facts.settings
    how = (
        "no DistributedSampler"
        if not settings.distributed_sampler
        else f"DistributedSampler with{'out' * (not settings.set_epoch)} set_epoch"
    )
    title = f"{plural(training.dataset_size, 'sample')}, {how}"
    heading = style.heading(title, "* came more than once in its epoch", training.facts.source)
    grid: dict[str, Any] = {"xgap": 2, "ygap": 2, "colorscale": "Cividis", "showscale": False, "hoverinfo": "skip"}
    return go.Figure(
        go.Heatmap(
            z=samples,
            y=[f"epoch {epoch}, rank {rank} " for epoch, rank in rows],
            text=text,
            texttemplate="%{text}",
            **grid,
        ),
        style.headed(
            heading,
            height=100 + 26 * len(rows),
            left=110,
            xaxis=style.axis("position in the rank's epoch", showgrid=False, dtick=1),
            yaxis={"autorange": "reversed", "showgrid": False},
        ),
    )


def target_chart(*tables: pd.DataFrame) -> go.Figure:
    """The tables of `time_to_target`, each with its band, and the ranks past which more gain little."""
    traces: list[go.Scatter] = []
    for table, colour in zip(tables, cycle(style.SERIES)):
        ranks, seconds = table["world_size"], table["seconds"]
        enough = int(ranks[seconds <= 1.25 * seconds.min()].iloc[0])
        band = {
            "fill": "toself",
            "fillcolor": colour,
            "opacity": 0.15,
            "line_width": 0,
            "mode": "lines",
            "hoverinfo": "skip",
        }
        name = f"{style.plain(table['link'].iloc[0])}: little to gain past {plural(enough, 'rank')}"
        traces += [
            go.Scatter(
                x=np.append(ranks, ranks[::-1]),
                y=np.append(table["seconds_low"], table["seconds_high"][::-1]),
                showlegend=False,
                **band,
            ),
            go.Scatter(
                x=ranks, y=seconds, name=name, line_color=colour, hovertemplate="%{x} ranks: %{y:.2g} s<extra></extra>"
            ),
        ]
    noise = tables[0]["noise_scale"].iloc[0]
    heading = style.heading(
        "Time to the target loss",
        "",
        f"predicted, to an order of magnitude: a noise scale of about {float(f'{noise:.2g}'):,.0f} samples, "
        f"shaded from 1/{UNCERTAINTY} to {UNCERTAINTY} times that",
    )
    return go.Figure(
        traces,
        style.headed(
            heading,
            height=380,
            below=90,
            showlegend=True,
            xaxis=style.axis("ranks", type="log", tickvals=list(tables[0]["world_size"])),
            yaxis=style.axis("seconds", type="log", dtick="D2", tickformat="~g"),
        ),
    )
