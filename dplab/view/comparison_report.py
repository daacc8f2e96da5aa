"""A comparison as one page that needs no network."""

from html import escape
from os import PathLike
from typing import Any

import plotly.io

from dplab.diagnosis.diagnosis import diagnose
from dplab.diagnosis.gate import FAILED, PASSED, RESULTS, Gate
from dplab.timeline.comparison import Comparison
from dplab.timeline.timeline import WARM_UP_STEPS
from dplab.view.charts import style
from dplab.view.charts.gantt import static_figure
from dplab.view.charts.pace import pace_figure
from dplab.view.dashboard.texts import paragraphs
from dplab.view.page import write_page
from dplab.view.tables import table

_STYLE = f"""
.answer {{ border-left: 5px solid {style.GREY}; background: #8881; padding: 1px 14px; margin: 8px 0; }}
.answer > p:first-child {{ font-size: 1.1em; }}
.{FAILED} {{ border-color: {style.VERMILION}; }} .{PASSED} {{ border-color: {style.GREEN}; }}
"""
_MEANINGS = {
    "throughput": "Of all ranks, over wall time.",
    "mean step": "Wall time over steps: stalls, checkpoints and evaluation included.",
    "median step": "The usual step, without any of those.",
    "exposed comm": "Communication in a step that no compute hides.",
    "sent by a rank": "In a step, by the rank that sends most.",
    "memory of a rank": "Weights, gradients, buckets, the optimizer's state and activations.",
    "peak memory": "Of the fullest rank, in the whole run.",
    "steps after warm-up": f"Without start-up and warm-up, which in a recording is the first {WARM_UP_STEPS} steps.",
}


def write_comparison(comparison: Comparison, path: str | PathLike[str], gate: Gate | None = None) -> None:
    """A `gate` on the same comparison adds its result and its other checks."""
    for run in comparison:
        run.check_export(path)
    sides = comparison.sides
    answers = [(RESULTS[own.outcome], [own.sentence, *own.notes]) for own in comparison.verdicts]
    answers += [(own.result, own.sentence.splitlines()) for own in gate.further_checks] if gate else []
    diagnoses = gate.diagnoses if gate else map(diagnose, comparison)
    figures = [(title, *texts, _MEANINGS.get(title, "")) for title, texts in comparison.readable().items()]
    body = [
        table(("Run", "From", "Job", "Source"), [(n, run.name, run.label, run.source) for n, run, _ in sides]),
        *(f'<div class="answer {result}">{paragraphs(sentences)}</div>' for result, sentences in answers),
        f"<h2>Figures</h2>{table(('', *(own.name for own in sides), ''), figures)}",
        f"<h2>Wall time of each step</h2>{_chart(pace_figure(sides))}",
        f"<h2>A typical step</h2>{_chart(static_figure(comparison.runs, names=comparison.names))}",
        *(
            f"<h2>Diagnosis of {escape(side.name)}</h2>{diagnosis._repr_html_()}"
            for side, diagnosis in zip(sides, diagnoses, strict=True)
        ),
    ]
    write_page(path, gate.headline if gate else "Comparison of runs", _STYLE, body)


def _chart(figure: dict[str, Any]) -> str:
    options = {"config": {"displaylogo": False}, "default_height": f"{figure['layout']['height']}px"}
    return str(plotly.io.to_html(figure, include_plotlyjs=False, full_html=False, validate=False, **options))
