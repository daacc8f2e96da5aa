"""A Timeline as a cell's value, and as HTML."""

import html
import json
import re
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any

import plotly.io
from IPython.display import HTML, display

from dplab.analysis.diagnosis import diagnose
from dplab.core.atomic import write_atomically
from dplab.core.comparison import Comparison
from dplab.core.timeline import Timeline
from dplab.core.units import format_bytes, format_number, plural
from dplab.view.gantt import static_figure

_UNIT = re.compile(r"(?<=\d) (?=ms|[KMG]iB)")  # stays with its number
_PAGE_STYLE = """
:root { color-scheme: light dark; font: 14px system-ui, sans-serif; }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; }
td, th { padding: 2px 14px 2px 0; text-align: left; }
"""


def mime_bundle(figure: Any, shown: object) -> dict[str, Any]:
    """`figure` may be a plain dict, which spares Plotly's validation."""
    plotted = json.loads(plotly.io.to_json(figure, validate=False))
    return {"application/vnd.plotly.v1+json": plotted, "text/plain": repr(shown)}


def show_comparison(comparison: Comparison) -> None:
    printed = comparison.printed_table()
    display(HTML(table(["", *printed.columns], printed.itertuples())))
    display(mime_bundle(static_figure(comparison.runs), comparison), raw=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}>{_UNIT.sub(chr(160), html.escape(str(cell)))}</{tag}>" for cell in cells)
            + "</tr>"
        )

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def bucket_details(run: Timeline, first: int, last: int, *, expanded: bool) -> str:
    inside = [run.facts.parameters[index] for bucket in run.facts.buckets[first : last + 1] for index in bucket]
    rows = [(p.title, " × ".join(map(str, p.shape)), p.dtype, format_bytes(p.nbytes)) for p in inside]
    name = f"Bucket {first}" if first == last else f"Buckets {first} to {last}"
    title = f"{name}: {format_bytes(sum(map(run.facts.sent_bytes, inside)))} in {plural(len(inside), 'tensor')}"
    listing = table(("parameter, in order of arrival", "shape", "dtype", "size"), rows)
    return f"<details{' open' if expanded else ''}><summary>{title}</summary>{listing}</details>"


def write_html(run: Timeline, path: str | PathLike[str]) -> None:
    label = html.escape(run.label)
    numbers = [
        (name, f"{value:.4g}" if name == "loss" else format_number(value)) for name, value in run.medians.items()
    ]
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{label}</title><style>{_PAGE_STYLE}</style>',
        f"<h1>{label}</h1><p>{html.escape(run.source)}</p>",
        plotly.io.to_html(
            static_figure([run]), validate=False, full_html=False, include_plotlyjs=True, config={"displaylogo": False}
        ),
        f"<h2>Diagnosis</h2>{diagnose(run)._repr_html_()}",
        f"<h2>Summary of {plural(len(run.step_numbers), 'step')}</h2>",
        table(("metric", "median over steps; for peak_bytes, the largest"), numbers),
        "<h2>Buckets</h2>",
        *(bucket_details(run, number, number, expanded=False) for number in range(len(run.facts.buckets))),
        "</html>",
    ]
    write_atomically(path, (part.encode() for part in page))
