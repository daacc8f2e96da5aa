"""Slow steps that recur, which medians hide."""

from collections.abc import Iterator

import msgspec
import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.timeline import metrics
from dplab.units import format_ms

_UNSEEN = "backward or its collectives"
_FIXES = {
    _UNSEEN: "those steps were not traced; record with trace_every=1 to tell which.",
    "data": "look at what the loop does now and then: saving, logging, evaluating, starting the loader's workers.",
    "forward": "look for recompilation, garbage collection or much longer inputs.",
    "backward": "look for recompilation, garbage collection or much longer inputs.",
    "optimizer": "look at what the loop does now and then around the optimizer's step, such as logging.",
    "transfer": "look for other traffic on the network.",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    run, times = evidence.recent, evidence.times
    if not run.stall_ms:
        return
    # A rank may wait unseen for another's stall, but no sooner than in that phase. So the earliest one is the cause.
    raw = metrics.per_rank_step(run.tables, msgspec.structs.replace(run.facts, hidden_waits=()))
    times = times | {f"{own}_ms": raw[f"{own}_ms"].reshape(len(run.stalls), -1) for own in run.facts.hidden_waits}
    excess = {}
    for phase in [own for own in _FIXES if own != _UNSEEN]:
        longest = times[f"{phase}_ms"].max(1)
        excess[phase] = max(np.nan_to_num(longest[run.stalls].mean() - np.median(longest)), 0.0)
    phase = next(own for own in excess if excess[own] >= 0.8 * max(excess.values()))
    added_ms = run.step_ms[run.stalls].mean() - evidence.step_ms
    if not run.traced[run.stalls].all() and not excess[phase] > added_ms / 2:
        phase = _UNSEEN
    numbers = np.array(run.step_numbers)[run.stalls]
    yield Finding(
        "stalls",
        f"Some steps stall in {phase}",
        f"{len(numbers):,} of {len(run.stalls):,} steps, such as {numbers[0]} and {numbers[1]}, take "
        f"{format_ms(run.step_ms[run.stalls].mean())} on average, against a median of {format_ms(evidence.step_ms)}.",
        run.stall_ms,
        _FIXES[phase],
    )
