"""The doctor's report as an offline page."""

import html
from os import PathLike

from dplab.doctor.report import Report
from dplab.units import format_number
from dplab.view.page import write_page
from dplab.view.tables import table

_MARKS = {"passed": "✓", "warning": "!", "failed": "✗", "not checked": "–"}
_STYLE = """
table { border-collapse: collapse; }
tr { border-bottom: 1px solid #8884; }
td:nth-child(-n + 2) { white-space: nowrap; }
"""


def write_doctor_report(report: Report, path: str | PathLike[str]) -> None:
    worst_first = sorted(report.checks, key=lambda own: ("failed", "warning", own.verdict).index(own.verdict))
    checks = [(f"{_MARKS[own.verdict]} {own.verdict}", own.name, own.evidence, own.remedy) for own in worst_first]
    ranks = [
        (own["rank"], own["host"], *map(format_number, (own["tflops"], own["memory_gbs"]))) for own in report.ranks
    ]
    pairs = [
        (
            "{} and {}".format(*own["ranks"]),
            own["over"],
            *(format_number(own[name] or float("nan")) for name in ("gbps", "expected_gbps")),
        )
        for own in report.pairs
    ]
    body = [f"<p><b>{html.escape(report.headline)}</b></p>", table(("verdict", "check", "measured", "remedy"), checks)]
    body += ["<h2>Ranks</h2>", table(("rank", "host", "matmul, TFLOP/s", "memory, GB/s"), ranks)] * bool(ranks)
    body += ["<h2>Pairs</h2>", table(("ranks", "over", "measured, Gb/s", "expected, Gb/s"), pairs)] * bool(pairs)
    write_page(path, "dplab doctor", _STYLE, body, with_plotly=False)
