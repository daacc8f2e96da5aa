"""The dashboard's HTML. Whatever a user named or printed is escaped here."""

import math
from collections.abc import Iterable
from html import escape

from dplab.config.settings import Settings
from dplab.search.tuning import Tuning
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.timeline import Timeline
from dplab.units import MIB, format_bytes, format_ms, format_number
from dplab.view.charts import style
from dplab.view.charts.gantt import Panel
from dplab.view.charts.legend import KINDS

_STRIPES = f"repeating-linear-gradient(135deg, {style.VERMILION} 0 2px, #FBE3D5 2px 4px)"
# The parts of `Timeline.breakdown`: each one's fill and meaning.
_PARTS = {
    "compute": (style.BLUE, "Forward, backward, copy-out and the optimizer."),
    "exposed transfer": (_STRIPES, "Sending, with no compute to hide it."),
    "peer wait": (style.YELLOW, "Waiting for a slower rank to join a collective, with no compute to hide it."),
    "data": (style.GREY, KINDS["data"].meaning),
    "other": ("#8884", "Outside the phases and collectives, such as waking from a wait or PowerSGD's compression."),
    "not traced": ("#8884", "Backward and its communication, which only a traced step tells apart."),
    "pauses": (
        KINDS["checkpoint"].colour,
        "What evaluation and checkpoints add to the mean step, on top of the median.",
    ),
    "stalls": ("#A0522D", "What steps of over 1.5 times the median add to the mean. It comes on top of the median."),
    "exposed communication": (_STRIPES, "Transfer and peer wait, which only all ranks' files could tell apart."),
}
_LEAST_PART = 0.005


def _swatch(fill: str, words: str, meaning: str) -> str:
    return f'<span title="{escape(meaning)}"><i style="background:{fill}"></i>{words}</span>'


def legend(names: list[str]) -> str:
    kinds = {name: KINDS[name] for name in names if KINDS[name].meaning}
    words = (_swatch(_STRIPES if name == "exposed" else own.colour, name, own.meaning) for name, own in kinds.items())
    return f'<div class="dplab-words">{"".join(words)}</div>'


def _tile(value: str, name: str, meaning: str) -> str:
    return f'<div class="dplab-tile" title="{escape(meaning)}"><b>{value}</b><small>{name}</small></div>'


def _where_it_goes(run: Timeline) -> str:
    parts = run.breakdown()
    if run.facts.origin != "predicted" and len(run.ranks) < run.world_size:
        parts["exposed communication"] = parts.pop("exposed transfer") + parts.pop("peer wait")
    if not run.traced.any():
        parts["not traced"] = parts.pop("other")
    total = sum(parts.values())
    shown = {name: ms for name, ms in parts.items() if ms >= _LEAST_PART * total}
    bar = "".join(
        f'<div title="{name}: {ms / total:.0%}" style="width:{ms / total:.2%};background:{_PARTS[name][0]}"></div>'
        for name, ms in shown.items()
    )
    words = "".join(
        _swatch(_PARTS[name][0], f"{name} {'+' * (name in ('stalls', 'pauses'))}{format_number(ms)}", _PARTS[name][1])
        for name, ms in shown.items()
    )
    inner = f'<div class="dplab-bar">{bar}</div><div class="dplab-words">{words}<span>ms</span></div>'
    return f'<div class="dplab-tile dplab-where">{inner}</div>'


def _scaling(run: Timeline, alone_ms: float | None) -> str:
    numbers = run.medians
    if run.world_size == 1 or not numbers["comm_ms"] > 0:
        return ""
    if alone_ms:
        meaning = f"The step on one rank alone, predicted to be {format_ms(alone_ms)}, over this one."
        return _tile(f"≈ {alone_ms / numbers['step_ms']:.0%}", "of linear scaling", meaning)
    meaning = "The part of the step that does not wait for communication, which also slows the compute beside it."
    return _tile(f"≤ {1 - numbers['exposed_ms'] / numbers['step_ms']:.0%}", "of linear scaling", meaning)


def tiles(run: Timeline, alone_ms: float | None, pinned: Timeline | None) -> str:
    numbers, predicted, count = run.medians, run.facts.origin == "predicted", len(run.timed_ms)
    which = "predicted step" if predicted else f"median of {count:,}" if count > 1 else f"step {run.step_numbers[0]}"
    meaning = run.source + "; steps with the tracer off" * bool(len(run.untraced_ms))
    shown = [_tile(format_ms(numbers["step_ms"]), which, meaning), _where_it_goes(run)]
    if not math.isnan(numbers["samples_per_s"]):
        shown.append(_tile(format_number(numbers["samples_per_s"]), "samples/s", "On all ranks together."))
    if not math.isnan(numbers["tokens_per_s"]):
        shown.append(_tile(format_number(numbers["tokens_per_s"]), "tokens/s", "On all ranks together, with padding."))
    shown.append(_scaling(run, alone_ms))
    if pinned:
        change = numbers["step_ms"] / pinned.medians["step_ms"] - 1
        shown.append(_tile(f"{change:+.1%}", "vs. pinned", "The change in the median step."))
    return f'<div class="dplab-tiles{" dplab-predicted" * predicted}">{"".join(shown)}</div>'


def readout(settings: Settings, facts: RunMetadata | None) -> str:
    cap, whole_bytes = settings.bucket_cap_mb, facts.trained_bytes if facts else 0
    if facts and not facts.knows_each_gradient:
        return "not in the trace"
    if not settings.can_change_buckets:
        return f"set by {settings.strategy}"
    if cap is None:
        return "a size for each" if settings.bucket_cap_mb_list else "1, then 25 MiB"
    return f"{format_number(cap)} MiB{' (all)' if 0 < whole_bytes <= cap * MIB else ''}"


def drawn(panel: Panel, remark: str) -> str:
    facts = panel.run.facts
    what = "a prediction" if facts.origin == "predicted" else f"step {panel.step}, {facts.how_timed}"
    return escape(f"Drawn: {what}. {remark}")


def loss_and_memory(panel: Panel) -> str:
    run, row = panel.run, panel.run.step_numbers.index(panel.step)
    known = [f"loss {run.per_step['loss'][row]:.4g}"] if run.has_loss else []
    if not math.isnan(peak := run.per_step["peak_bytes"][row]):
        known.append(f"peak memory so far {format_bytes(peak)}")
    return f"Step {panel.step}: {', '.join(known)}." if known else ""


def state(words: str, *, running: bool, failed: bool) -> str:
    return f'<span class="dplab-state{" dplab-running" * running}{" dplab-failed" * failed}">{escape(words)}</span>'


def paragraphs(sentences: Iterable[str]) -> str:
    return "".join(f"<p>{escape(sentence)}</p>" for sentence in sentences if sentence)


def finding(sentence: str) -> str:
    return f"<p><b>Top finding:</b> {escape(sentence)}</p>" if sentence else ""


def refusal(reason: str) -> str:
    first, _, traceback = reason.partition("\n")
    details = f"<pre>{escape(traceback.strip())}</pre>" if traceback else ""
    return f'<div class="dplab-error"><b>Not applied:</b> {escape(first)}{details}</div>' if reason else ""


def failure(error: Exception | None) -> str:
    if not error:
        return ""
    return f'<div class="dplab-error"><b>{type(error).__name__}</b><pre>{escape(str(error))}</pre></div>'


def answer(tuning: Tuning | None) -> str:
    if not tuning:
        return ""
    verdict, *more = map(escape, tuning.sentences()[:-1])
    if tuning.best is tuning.ddp_only:
        call = escape(tuning.call)
        verdict = verdict.replace(call, f"<code>{call}</code><button>Copy</button>").replace("</button>:", "</button>")
    else:
        verdict += f"<details><summary>code</summary><pre>{escape(tuning.code())}</pre><button>Copy</button></details>"
    details = f"<details><summary>more</summary>{' '.join(more)}</details>"
    return f'<div class="dplab-answer"><b>Tuned.</b> {verdict}{details}</div>'


def printed(lines: list[str]) -> str:
    latest = "\n".join(line[:300] for line in lines[-12:])
    return f"<pre>{escape(latest)}</pre>" if lines else ""
