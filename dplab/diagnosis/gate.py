"""Whether a change may pass: by its throughput and, if asked, by its memory and its findings."""

import math
import textwrap
from collections import defaultdict
from functools import cached_property
from typing import Any, Final, NamedTuple

from dplab import checks
from dplab.diagnosis.diagnosis import Diagnosis, diagnose
from dplab.timeline.comparison import Comparison
from dplab.timeline.significance import CONFIDENCE, FEWEST_ROUNDS
from dplab.timeline.throughput import models
from dplab.timeline.throughput.verdict import DEFAULT_THRESHOLD, FASTER, SLOWER, WITHIN_THRESHOLD
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, format_columns, plural

PASSED: Final = "passed"
FAILED: Final = "failed"
INCONCLUSIVE: Final = "inconclusive"
RESULTS = defaultdict(lambda: INCONCLUSIVE, {SLOWER: FAILED, FASTER: PASSED, WITHIN_THRESHOLD: PASSED})  # of verdicts
NAMES = ("BEFORE", "AFTER")
_LETTERS_IN_LINE = 100


class Check(NamedTuple):
    result: str
    sentence: str
    details: dict[str, Any]  # for programs


class Gate:
    """`memory_threshold` is the growth of peak memory that is tolerated, in percent. None leaves memory out."""

    def __init__(
        self,
        before: Timeline,
        after: Timeline,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        memory_threshold: float | None = None,
        on_findings: bool = False,
        allow_different_models: bool = False,
    ) -> None:
        if (differs := models.difference(before.facts, after.facts)) and not allow_different_models:
            raise ValueError(
                f"{before.name} and {after.name} are of different models ({differs}); compare runs of one model, "
                "or pass --allow-different-models."
            )
        for run in (before, after):
            if run.facts.origin == "predicted":
                raise ValueError(f"{run.name} is a prediction, which has no noise to judge by; compare measured runs.")
            if len(run.step_numbers) < FEWEST_ROUNDS:
                raise ValueError(
                    f"{run.name} has {plural(len(run.step_numbers), 'step')}, too few to show its noise; "
                    f"compare runs of {FEWEST_ROUNDS} or more."
                )
        self.comparison = Comparison(
            before, after, threshold=threshold, names=NAMES, allow_different_models=allow_different_models
        )
        (self.verdict,) = self.comparison.verdicts
        self.checks = {"throughput": self._throughput()}
        if memory_threshold is not None:
            tolerated = checks.amount("memory_threshold", memory_threshold, "percent", zero=True)
            self.checks["memory"] = _memory(before, after, tolerated)
        if on_findings:
            self.checks["findings"] = _findings(*self.diagnoses)

    @cached_property
    def diagnoses(self) -> list[Diagnosis]:
        return [diagnose(run) for run in self.comparison]

    @property
    def further_checks(self) -> list[Check]:
        return [own for name, own in self.checks.items() if name != "throughput"]

    @property
    def result(self) -> str:
        results = {own.result for own in self.checks.values()}
        return next(own for own in (FAILED, INCONCLUSIVE, PASSED) if own in results)

    @property
    def headline(self) -> str:
        """The result, and the checks that it is due to."""
        deciding = [name for name, own in self.checks.items() if own.result == self.result]
        if self.result == FAILED:
            faults = {"throughput": "is SLOWER", "memory": "needs more memory", "findings": "has new findings"}
            return f"FAILED: AFTER {' and '.join(faults[name] for name in deciding)}."
        return f"{self.result.upper()} on {' and '.join(deciding)}."

    def as_dict(self) -> dict[str, Any]:
        runs = {
            name.lower(): {"path": run.name, "label": run.label} | figures
            for name, run, figures in zip(NAMES, self.comparison, self.comparison.figures, strict=True)
        }
        results = {
            name: {"result": own.result, "text": own.sentence} | own.details for name, own in self.checks.items()
        }
        return {"result": self.result, "verdict": self.verdict.outcome} | runs | {"checks": results}

    def __str__(self) -> str:
        rows = [("", *NAMES), *((title, *texts) for title, texts in self.comparison.readable().items())]
        paragraphs = [
            [f"{name + ':':7} {run.name} ({run.label}; {run.source})" for name, run, _ in self.comparison.sides],
            format_columns(rows, gap=3),
            textwrap.wrap(self.verdict.sentence, _LETTERS_IN_LINE),
            *([[f"- {note}" for note in self.verdict.notes]] * bool(self.verdict.notes)),
            *(own.sentence.splitlines() for own in self.further_checks),
            [self.headline],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs)

    def _throughput(self) -> Check:
        verdict = self.verdict
        details = {
            "unit": verdict.unit,
            "change": verdict.throughput._asdict(),
            "time_change": verdict.time._asdict(),
            "confidence": CONFIDENCE,
            "threshold": self.comparison.threshold / 100,
            "notes": verdict.notes,
        }
        return Check(RESULTS[verdict.outcome], verdict.sentence, details)


def _memory(before: Timeline, after: Timeline, threshold: float) -> Check:
    peaks = [run.medians["peak_bytes"] for run in (before, after)]
    details = {"change": math.nan, "threshold": threshold / 100}
    if unknown := [name for name, peak in zip(NAMES, peaks, strict=True) if math.isnan(peak)]:
        return Check(INCONCLUSIVE, f"Peak memory was not seen in {' or '.join(unknown)}.", details)
    if before.facts.hardware.device != after.facts.hardware.device:
        return Check(INCONCLUSIVE, "Peak memory is a GPU's in one run and the host's in the other.", details)
    change = details["change"] = peaks[1] / peaks[0] - 1
    grew = peaks[1] * 100 > peaks[0] * (100 + threshold)
    sentence = (
        f"Peak memory went from {format_bytes(peaks[0])} to {format_bytes(peaks[1])} ({change:+z.1%}), "
        f"{'beyond' if grew else 'within'} the {threshold:g}% that is tolerated."
    )
    return Check(FAILED if grew else PASSED, sentence, details)


def _findings(before: Diagnosis, after: Diagnosis) -> Check:
    known = {finding.name for finding in before}
    added = [finding for finding in after if finding.name not in known]
    new = [finding for finding in added if finding.name not in before.unchecked]
    # What only one of the runs was checked for may or may not be new.
    undecided = {own.name: f"BEFORE: {before.unchecked[own.name]}" for own in added if own.name in before.unchecked}
    undecided |= {
        name: f"AFTER: {reason}"
        for name, reason in after.unchecked.items()
        if name not in known and name not in before.unchecked
    }
    unchecked = {name: reason for name, reason in after.unchecked.items() if name in before.unchecked}
    lines = [f"New finding in AFTER: {finding}" for finding in new]
    lines += [f"Whether {name} is new is unknown, since it was not checked in {why}" for name, why in undecided.items()]
    lines = lines or ["AFTER has no finding that BEFORE lacks."]
    lines += [f"Checked in neither run: {', '.join(unchecked)}."] * bool(unchecked)
    details = {"new": [finding._asdict() for finding in new], "undecided": undecided, "unchecked": unchecked}
    return Check(FAILED if new else INCONCLUSIVE if undecided else PASSED, "\n".join(lines), details)
