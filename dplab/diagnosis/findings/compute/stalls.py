"""Slow steps that no other check explains, which medians hide."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.diagnosis.work import PARTS, Mask
from dplab.timeline.metrics import Floats
from dplab.units import format_duration

_SLOW = 0.25  # of the step, beyond the usual one
_STRETCHES, _SHORTEST_STRETCH = 8, 10
_UNSEEN = "backward or its collectives"
_INPUTS = "look for much longer inputs, a throttled or shared device, or other work on the host."
_NOW_AND_THEN = "look at what the loop does now and then: saving, logging, evaluating, starting the loader's workers."
_FIXES = {
    _UNSEEN: "those steps were not traced; record with --trace-every 1 (trace_every=1) to tell which.",
    **dict.fromkeys(("loader", "data", "clip", "optimizer"), _NOW_AND_THEN),
    **dict.fromkeys(("forward", "backward"), _INPUTS),
    "transfer": "look for other traffic on the network.",
}


def check(evidence: Evidence) -> Iterator[Outcome]:
    work, run, left_ms = evidence.work, evidence.run, evidence.work.left_ms
    if evidence.facts.origin == "predicted":
        return
    if len(left_ms) < 3:
        yield Unchecked(("stalls",), "It has fewer than three steps.")
        return
    # The quickest stretch, since the job may have been slow for most of the run.
    stretches = np.array_split(left_ms, np.clip(len(left_ms) // _SHORTEST_STRETCH, 1, _STRETCHES))
    excess = left_ms - (usual_ms := min(float(np.median(own)) for own in stretches))
    slow = (excess > _SLOW * max(usual_ms, evidence.step_ms - float(np.median(excess)))) & work.settled
    if not evidence.adds_up(costs := excess * slow, 0.11):
        return
    slow = costs > np.average(costs, weights=costs) / 10  # those that make up the cost
    # A rank may wait unseen for another's stall, but no sooner than in that part. So the earliest one is the cause.
    times = work.raw | {"transfer": run.per_rank_step["transfer_ms"].reshape(work.shape)}
    added = {part: _added_ms(ms, slow) for part, ms in times.items()}
    longest = {part: float(ms.max(1).mean()) for part, ms in added.items()}
    part = next(own for own in longest if longest[own] >= 0.8 * max(longest.values()))
    rank, site, phase = None, "", _UNSEEN
    if run.traced[slow].all() or longest[part] > costs[slow].mean() / 2:
        by_rank, phase = added[part].mean(0), part if part == "transfer" else work.words_for(part)
        alone = len(by_rank) > 1 and np.count_nonzero(by_rank > by_rank.max() / 4) == 1
        rank = evidence.ranks[int(by_rank.argmax())] if alone else None
        site = work.site(part, slow[:, None] & (by_rank > by_rank.max() / 4)) if part in PARTS else ""
    numbers = work.numbers[slow]
    in_a_row = len(numbers) >= max(_SHORTEST_STRETCH, 0.75 * np.ptp(numbers))
    who = f"Steps {numbers[0]:,} to {numbers[-1]:,} are slower" if in_a_row else "Some steps stall"
    yield Finding(
        "stalls",
        f"{f'Step {numbers[0]:,} stalls' if len(numbers) == 1 else who} in {phase}",
        f"In {work.when(slow)}, {'the job' if rank is None else f'rank {rank}'} loses "
        f"{format_duration(costs[slow].mean())}{site}, against the run's quickest stretch. "
        f"That is {evidence.share_of_run(costs.mean())}.",
        float(costs.mean()),
        _FIXES[_UNSEEN if phase == _UNSEEN else part],
        rank,
    )


def _added_ms(ms: Floats, slow: Mask) -> Floats:
    """[slow step, rank], beyond the other steps. What is unknown adds nothing."""
    usual = ms[~slow & ~np.isnan(ms).any(1)]
    return np.nan_to_num(ms[slow] - (np.median(usual, axis=0) if len(usual) else np.nan)).clip(0)
