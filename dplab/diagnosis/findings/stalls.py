"""Slow steps that recur, which medians hide."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.units import format_ms

_UNSEEN = "a phase that waits for collectives"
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
    excess = {}
    for phase in _FIXES.keys() - {_UNSEEN}:
        longest = times[f"{phase}_ms"].max(1)
        excess[phase] = longest[run.stalls].mean() - np.median(longest)
    phase = max(excess, key=lambda name: np.nan_to_num(excess[name]))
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
