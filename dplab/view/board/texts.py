"""The dashboard's HTML. Whatever a user named or printed is escaped here."""

import html
from collections.abc import Iterable

from dplab.core.timeline import Timeline
from dplab.core.units import format_bytes, format_ms, format_number, plural

STYLE = """<style>
.dplab .widget-html-content { line-height: 1.45; width: 100%; }
.dplab-tiles { display: flex; flex-wrap: wrap; gap: 6px; align-items: center; margin: 6px 0; }
.dplab-tile { border: 1px solid rgba(128,128,128,.35); border-radius: 4px; padding: 3px 10px; min-width: 86px; }
.dplab-tile b { display: block; font-size: 1.35em; }
.dplab-predicted .dplab-tile { border-style: dashed; font-style: italic; }
.dplab-source { margin-left: 8px; flex: 1 1 260px; }
.dplab-error { border-left: 4px solid #D55E00; padding: 4px 10px; margin: 6px 0; }
.dplab pre { white-space: pre-wrap; max-height: 20em; overflow: auto; line-height: 1.3; margin: 4px 0; }
.dplab p { margin: 2px 0; }
.dplab details { max-height: 20em; overflow: auto; }
.dplab td, .dplab th { padding: 0 16px 0 0; text-align: left; }
.dplab .annotation-text, .dplab .legendtext, .dplab [class$=tick] text, .dplab [class^=g-] text {
  fill: var(--jp-ui-font-color1, #777d85) !important; }
</style>"""


def _text(words: object) -> str:
    # An HTML widget typesets $...$ as TeX, unless the dollars lie in separate elements.
    return html.escape(str(words)).replace("$", "<span>$</span>")


def tiles(run: Timeline, predicted_ms: float | None, pinned: Timeline | None) -> str:
    numbers, predicted = run.medians, run.facts.origin == "predicted"
    shown = {
        "step": format_ms(numbers["step_ms"]),
        "exposed": format_ms(numbers["exposed_ms"]),
        "overlap": f"{numbers['overlap']:.0%}",
    }
    if numbers["samples_per_s"] > 0:
        shown["samples/s"] = format_number(numbers["samples_per_s"])
    if pinned:
        shown["step vs. pinned"] = f"{numbers['step_ms'] / pinned.medians['step_ms'] - 1:+.1%}"
    lines = [run.source]
    if not predicted:
        details = [f"median of {plural(len(run.step_numbers), 'step')}"]
        if "loss" in numbers:
            details.append(f"loss {run.per_step['loss'][-1]:.4g}")
        if numbers["peak_bytes"] > 0:
            details.append(f"peak memory {format_bytes(numbers['peak_bytes'])}")
        lines.append(", ".join(details))
        if predicted_ms:
            lines.append(
                f"prediction was {format_ms(predicted_ms)}, off by {predicted_ms / numbers['step_ms'] - 1:+.1%}"
            )
    boxes = "".join(f'<div class="dplab-tile">{name}<b>{value}</b></div>' for name, value in shown.items())
    source = f'<div class="dplab-source">{"<br>".join(map(_text, lines))}</div>'
    return f'<div class="dplab-tiles{" dplab-predicted" * predicted}">{boxes}{source}</div>'


def paragraphs(sentences: Iterable[str]) -> str:
    return "".join(f"<p>{_text(sentence)}</p>" for sentence in sentences if sentence)


def headed(heading: str, sentence: str) -> str:
    return f"<p><b>{heading}:</b> {_text(sentence)}</p>" if sentence else ""


def failure(error: Exception | None) -> str:
    if not error:
        return ""
    return f'<div class="dplab-error"><b>{type(error).__name__}</b><pre>{_text(error)}</pre></div>'


def printed(lines: list[str]) -> str:
    latest = "\n".join(line[:300] for line in lines[-12:])
    return f"<pre>{_text(latest)}</pre>" if lines else ""
