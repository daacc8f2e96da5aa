"""Ranks that keep the others waiting, for all of the run or for a part of it."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.diagnosis.options import spelled
from dplab.diagnosis.work import PARTS, Mask
from dplab.timeline.metrics import Floats
from dplab.units import format_ms

_LATE, _CLEARLY_LATE, _LEAST_COST = 0.06, 0.12, 0.03  # of the step
_MOSTLY = 0.75
_RANKS_OF_A_HOST = 8
_FIXES = {
    "loader": "look at the data loader there: its workers, its disk and its share of the samples.",
    "data": "look at the data there, and for work that only some ranks do, such as logging.",
    "forward": "look for longer inputs, extra work such as logging, a throttled or shared device, or a busy host.",
    "backward": "look for longer inputs, a throttled or shared device, or a busy host.",
    "optimizer": "look for work that only some ranks do, such as logging or saving.",
}


def compared_parts(evidence: Evidence) -> list[str]:
    """Where ranks share out the optimizer's work, it is unequal by design."""
    unequal = evidence.settings.spec.has_server or evidence.settings.spec.stage == 1
    return [part for part in PARTS if not (unequal and part == "optimizer")]


def why_not_compared(evidence: Evidence) -> str:
    if len(evidence.ranks) < 2:
        return "It holds only one of the job's ranks."
    return "It has fewer than three steps." * (evidence.work.shape[0] < 3)


def _lateness(ms: Floats) -> Floats:
    """Against a quick rank, since half of them or more may be slow."""
    return ms - np.quantile(ms, 0.25, axis=1, method="lower", keepdims=True)


def _stretches(late: Mask) -> Mask:
    """For each rank, the longest stretch in which it is mostly late, if chance would not give one so long."""
    steps, ranks = late.shape
    sums = np.vstack([np.zeros(ranks), np.where(late, 1.0, _MOSTLY / (_MOSTLY - 1)).cumsum(0)])
    gains = sums - np.minimum.accumulate(sums)
    ends, rows = gains.argmax(0), np.arange(steps + 1)[:, None]
    firsts = np.where(rows <= ends, sums, np.inf).argmin(0)
    beyond_chance = gains.max(0) >= np.log2(late.size) + 4
    always = (late.mean(0) >= _MOSTLY) & ~(beyond_chance & (ends - firsts > late.sum(0) - 2))
    return ((rows[:-1] >= firsts) & (rows[:-1] < ends) & beyond_chance) | always


def check(evidence: Evidence) -> Iterator[Outcome]:
    work, run, step_ms = evidence.work, evidence.run, evidence.step_ms
    if run.world_size == 1 or evidence.facts.origin == "predicted":
        return
    if reason := why_not_compared(evidence):
        yield Unchecked(("straggler",), reason)
        return
    parts = {part: work[part] for part in compared_parts(evidence)}
    lateness = _lateness(np.sum(list(parts.values()), axis=0))
    # A traced step stands in for many, and must not count as many.
    always_seen = _lateness(
        np.sum([parts[part] for part in parts if part not in work.hidden] or [lateness * 0], axis=0)
    )
    late = _stretches(always_seen > _LATE * step_ms)
    if work.hidden and len(traced := np.flatnonzero(run.traced)) >= 3:
        late |= _stretches(lateness[traced] > _LATE * step_ms)[np.searchsorted(traced, run.nearest_traced)]
    late &= lateness > _LATE * step_ms / 2
    lags = np.array([np.median(own[rows]) if rows.any() else 0.0 for own, rows in zip(lateness.T, late.T, strict=True)])
    late &= lags >= _CLEARLY_LATE * step_ms
    if not evidence.matters(cost_ms := float((late * lags).max(1).mean()), _LEAST_COST):
        return
    by_part = {part: _lateness(ms).clip(0) * late for part, ms in parts.items()}
    part = max(by_part, key=lambda own: np.median(by_part[own][late]))
    for own, ms in by_part.items():
        work.remove(own, ms)
    work.explain((lateness * late).max(1))

    ranks, steps = np.array(evidence.ranks)[late.any(0)].tolist(), work.numbers[late.any(1)]
    one, phase = len(ranks) == 1, work.words_for(part)
    when = f"from step {steps[0]:,} to {steps[-1]:,}" if np.ptp(steps) < _MOSTLY * np.ptp(work.numbers) else ""
    yield Finding(
        "straggler",
        f"Rank {ranks[0]} straggles in {phase}" if one else f"Ranks {_listed(ranks)} straggle in {phase}",
        f"{'It is' if one else 'They are'} late {when or f'in {late.any(1).mean():.0%} of steps'}, by "
        f"{format_ms(lags[late.any(0)].max())}{work.site(part, late)}.{_hosts(evidence, ranks)}",
        cost_ms,
        _FIXES[part] if phase == PARTS[part] else f"{spelled(evidence.observed, 'log_less')}.",
        evidence.ranks[int((late * lags).sum(0).argmax())],
        ranks=tuple(ranks),
    )


def _listed(ranks: list[int]) -> str:
    runs = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
    words = [word for own in runs for word in ([f"{own[0]} to {own[-1]}"] if len(own) > 2 else map(str, own))]
    words = words if len(words) <= 6 else [*words[:5], "more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _hosts(evidence: Evidence, ranks: list[int]) -> str:
    hosts = dict(zip(evidence.ranks, evidence.facts.hardware.hosts, strict=False))
    if len(hosts) < len(evidence.ranks):
        block = list(range(first := ranks[0] // _RANKS_OF_A_HOST * _RANKS_OF_A_HOST, first + _RANKS_OF_A_HOST))
        return f" With {_RANKS_OF_A_HOST} ranks to a host, that is one host." * (ranks == block)
    own = sorted({hosts[rank] for rank in ranks})
    if len(set(hosts.values())) == 1 or len(own) > 3:
        return ""
    whole = len(ranks) == sum(host in own for host in hosts.values())
    return f" That is {'every rank of' if whole else 'on'} host {' and '.join(own)}."
