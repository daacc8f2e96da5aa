"""The tables and the course of memory of a simulated step."""

from collections.abc import Mapping

import numpy as np

from dplab.simulation.network import Ranks
from dplab.simulation.profile import ROOT
from dplab.simulation.scheduler import Scheduler
from dplab.timeline.memory import OWNERS, Memory, MemoryOverTime
from dplab.timeline.metrics import Floats
from dplab.timeline.tables import (
    ALL_RANKS,
    COLLECTIVES,
    DTYPES,
    KIND,
    PURPOSES,
    ROW_MASK,
    SPAN_ROW,
    STEP_ROW,
    Group,
    Table,
    Tables,
    is_kind,
)

MOST_SPANS = 500_000
_MOST_POINTS, _MOST_REPEATED_POINTS = 400, 100_000


def count_spans(rank: Scheduler) -> int:
    repeated = sum(own.count * (own.end[1] - own.start[1] + 2 * (own.end[2] - own.start[2])) for own in rank.repeats)
    return len(rank.spans) + 2 * len(rank.sent) + repeated


def _repeated(rows: Table, rank: Scheduler, column: int, scale: int = 1) -> tuple[Table, Floats]:
    """With all micro-batches, and how much later than its original each row is."""
    later = np.zeros(len(rows))
    for start, end, count in rank.repeats:
        first, stop = int(start[column]) * scale, int(end[column]) * scale
        shifts = np.repeat(np.arange(1, count + 1) * (end[0] - start[0]), stop - first)
        rows = np.concatenate([rows[:stop], *[rows[first:stop]] * count, rows[stop:]])
        later = np.concatenate([later[:stop], shifts, later[stop:]])
    return rows, later


def _spans(rank: Scheduler, names: dict[str, int]) -> Table:
    """Groups are numbered as in `groups_of`."""
    groups = {own: code for code, own in enumerate(groups_of(rank), 1)}
    phases = [
        (0, 0, KIND[kind], names.setdefault(name, len(names)), start, end, 0, -1, -1, 0, 0, 0, -1, 0)
        for kind, name, start, end in rank.spans
    ]
    sent = []
    for (kind, nbytes, purpose, dtype, bucket, ranks), ready, start, end in rank.sent:
        name = purpose if kind in ("broadcast", "scatter") else ROW_MASK if purpose == "row_mask" else kind
        name = f"bucket {bucket}" if bucket >= 0 else name
        code, group = names.setdefault(name, len(names)), groups[ranks] if ranks else 0
        about = nbytes, bucket, -1, group, DTYPES.index(dtype) if dtype in DTYPES else 0, PURPOSES.index(purpose), -1, 0
        sent += [(0, 0, KIND["queued"], code, ready, start, *about), (0, 0, KIND[kind], code, start, end, *about)]
    parts = _repeated(np.array(phases, SPAN_ROW), rank, 1), _repeated(np.array(sent, SPAN_ROW), rank, 2, 2)
    spans, later = (np.concatenate(own) for own in zip(*parts, strict=True))
    spans["start_ms"] += later
    spans["end_ms"] += later
    for group in range(len(groups) + 1):
        own = is_kind(spans, "queued", *COLLECTIVES) & (spans["group"] == group)
        spans["order"][own] = np.arange(own.sum()) // 2
    spans = spans[~is_kind(spans, "queued") | (spans["bucket"] >= 0)]
    return spans[np.argsort(spans["start_ms"], kind="stable")]


def groups_of(rank: Scheduler) -> list[Ranks]:
    return list(dict.fromkeys(own.ranks for own, *_ in rank.sent if own.ranks))


def tables_of(ranks: Mapping[int, Scheduler], step_ms: float, samples: int, tokens: int, peak_bytes: int) -> Tables:
    names: dict[str, int] = {}
    groups, parts = {ALL_RANKS: 0}, []
    drawn = {id(own): _spans(own, names) for own in {id(own): own for own in ranks.values()}.values()}
    for number, rank in ranks.items():
        own = [Group(f"stride {each.stride}, size {each.size}", each.around(number)) for each in groups_of(rank)]
        codes = np.array([0, *(groups.setdefault(group, len(groups)) for group in own)])
        parts.append(spans := drawn[id(rank)].copy())
        spans["rank"], spans["group"] = number, codes[spans["group"]]
    steps = [(number, 0, 0.0, step_ms, np.nan, samples, peak_bytes, 0, 0, True, tokens) for number in ranks]
    return Tables(np.array(steps, STEP_ROW), np.concatenate(parts), tuple(names), tuple(groups))


def held_by(rank: Scheduler) -> Memory:
    """At the moments when a measured run counts them."""
    most, after_forward = rank.most, rank.at_phase["backward"]
    gradients = max(rank.at_phase[phase]["gradients"] for phase in ("data", "optimizer"))
    buckets = most["buckets"] + after_forward["gathered"]
    return Memory(
        *map(round, (most["parameters"], gradients, buckets, most["optimizer"], after_forward["activations"]))
    )


def peak_place(rank: Scheduler) -> str:
    _, phase, block, held = rank.peak_at
    is_late = held["activations"] > 0.8 * rank.at_phase["backward"]["activations"]
    if phase not in ("forward", "backward") or block is None:
        return {"optimizer": "the optimizer's step", "forward": phase, "backward": phase}.get(phase, "the reduction")
    return (
        f"{phase} of block {block}"
        if block != ROOT
        else f"{phase} of the {'head and loss' if is_late else 'layers outside the blocks'}"
    )


def memory_over_time(rank: Scheduler, step_ms: float) -> MemoryOverTime:
    course = np.array(rank.course)
    if sum(own.count * (own.end[3] - own.start[3]) for own in rank.repeats) <= _MOST_REPEATED_POINTS:
        course, later = _repeated(course, rank, 3)
        course[:, 0] += later
    if len(course) > 2 * _MOST_POINTS:  # of each stretch of time, the highest point and the last
        bins, totals = (course[:, 0] / step_ms * _MOST_POINTS).astype(np.intp), course[:, 1:].sum(1)
        lasts = np.flatnonzero(np.diff(bins := np.maximum.accumulate(bins), append=-1))
        course = course[np.union1d(lasts, np.lexsort((totals, bins))[lasts])]
    course = course[max(np.count_nonzero(course[:, 0] <= 0) - 1, 0) :]  # from when all is set up
    held = {owner: tuple(own.round().astype(int).tolist()) for owner, own in zip(OWNERS, course[:, 1:].T, strict=True)}
    held = {owner: own for owner, own in held.items() if any(own)}
    return MemoryOverTime(tuple(course[:, 0].round(4).tolist()), held, peak_place(rank))
