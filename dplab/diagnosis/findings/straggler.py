"""A rank that keeps the others waiting: always the same, or each in turn."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.units import format_ms

_PHASES = {
    "data": "look at its data loader: its workers, its disk and its share of the samples.",
    "forward": "look for longer inputs, extra work such as logging, or a throttled or shared device.",
    "backward": "look for longer inputs, or a throttled or shared device.",
    "optimizer": "look for work that only this rank does, such as logging or saving.",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    # Where ranks share out the optimizer's work, it is unequal by design.
    unequal = evidence.settings.spec.has_server or evidence.settings.spec.stage == 1
    phases = {name: evidence.times[f"{name}_ms"] for name in _PHASES if not (unequal and name == "optimizer")}
    phases = {name: times for name, times in phases.items() if not np.isnan(times).any()}
    work = np.sum(list(phases.values()), axis=0)
    if not phases or len(evidence.ranks) < 2 or len(work) < 3:
        return
    slowest = int(np.median(work, axis=0).argmax())

    def lag_ms(times: np.ndarray) -> float:
        return float(np.median(times[:, slowest] - np.median(np.delete(times, slowest, axis=1), axis=1)))

    def wait_ms(times: np.ndarray) -> float:
        return float(np.median(times.max(1) - times.mean(1)))

    last_share = float(np.mean(work.argmax(1) == slowest))
    if evidence.matters(lag_ms(work), 0.12) and last_share >= 0.75:
        phase, rank = max(phases, key=lambda name: lag_ms(phases[name])), evidence.ranks[slowest]
        yield Finding(
            "straggler",
            f"Rank {rank} straggles in {phase}",
            f"It is last in {last_share:.0%} of steps, and its {phase} takes {format_ms(lag_ms(phases[phase]))} "
            "longer than the others'.",
            lag_ms(work),
            _PHASES[phase],
            rank,
        )
    elif evidence.matters(cost_ms := wait_ms(work), 0.15):
        phase = max(phases, key=lambda name: wait_ms(phases[name]))
        yield Finding(
            "uneven_work",
            f"The ranks' work is uneven in {phase}",
            f"Which rank is last changes from step to step, and waiting for it takes {evidence.share(cost_ms)}.",
            cost_ms,
            "give the ranks equal work in each step: group samples by length, or pack them to one length.",
        )
