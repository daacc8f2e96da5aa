"""The one definition of each number. docs/reading.md gives the same in words."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import COLLECTIVES, COMPUTE, KINDS, PAUSES, PURPOSES, UNKNOWN_GROUP, Table, Tables, is_kind

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
# Without its buckets, backward cannot be told from the wait for them.
_NEED_TRACING = ("backward_ms", "copy_out_ms", "comm_ms", "transfer_ms", "peer_wait_ms", "exposed_ms",
                "exposed_transfer_ms", "overlap", "sent_bytes")  # fmt: skip
_OF_LARGEST_RANK = ("sent_bytes", "peak_bytes")


class Intervals(NamedTuple):
    """`row` is each interval's row in the table of steps."""

    row: Indices
    start: Floats
    end: Floats

    def total(self, rows: int) -> Floats:
        return np.bincount(self.row, self.end - self.start, rows).astype(np.float64)


def union(intervals: Intervals, without: Intervals | None = None) -> Intervals:
    """For each row, the time that `intervals` cover and `without` does not, as disjoint pieces."""
    parts = [intervals] if without is None else [intervals, without]
    row = np.concatenate([np.tile(part.row, 2) for part in parts])
    time = np.concatenate([edge for part in parts for edge in (part.start, part.end)])
    # One counter serves both sets: a single open veto outweighs every open interval.
    weights = (1, -(len(intervals.row) + 1))
    change = np.concatenate([np.repeat([w, -w], len(p.row)) for p, w in zip(parts, weights, strict=False)])
    # One integer key, of row and nanosecond: the parts are sorted runs, which a stable sort merely merges.
    earliest = np.full(row.max(initial=0) + 1, np.inf)
    np.minimum.at(earliest, row, time)
    ticks = ((time - earliest[row]) * 1e6).astype(np.int64)
    order = np.argsort(row * (ticks.max(initial=0) + 1) + ticks, kind="stable")
    row, time = row[order], time[order]
    inside = np.concatenate([[False], np.cumsum(change[order]) > 0])
    opens, closes = np.flatnonzero(inside[1:] > inside[:-1]), np.flatnonzero(inside[1:] < inside[:-1])
    keep = time[closes] > time[opens]
    return Intervals(row[opens][keep], time[opens][keep], time[closes][keep])


def step_rows(tables: Tables, spans: Table) -> Indices:
    def key(table: Table) -> NDArray[np.int64]:
        return (table["step"].astype(np.int64) << 32) + table["rank"]

    return np.searchsorted(key(tables.steps), key(spans))


def intervals_of(tables: Tables, *kinds: str) -> Intervals:
    spans = tables.spans[is_kind(tables.spans, *kinds)]
    return Intervals(step_rows(tables, spans), spans["start_ms"], spans["end_ms"])


def collective_keys(collectives: Table) -> NDArray[np.int64]:
    """Equal for the ranks' spans of one collective."""
    keys = (collectives["step"].astype(np.int64) << 32) + collectives["order"]
    if not collectives["group"].any() and collectives["peer"].max(initial=-1) < 0:
        return keys
    rank, peer, receives = collectives["rank"].astype(np.int64), collectives["peer"], is_kind(collectives, "recv")
    pair = np.where(peer < 0, 0, 1 + np.where(receives, (peer.astype(np.int64) << 20) + rank, (rank << 20) + peer))
    _, channel = np.unique((pair << 16) + collectives["group"], return_inverse=True)
    return np.unique(keys, return_inverse=True)[1] * (channel.max() + 1) + channel


def transfer_starts(collectives: Table) -> Floats:
    """When the last rank of its group joined each collective, held within this rank's own span."""
    _, which = np.unique(collective_keys(collectives), return_inverse=True)
    last_join = np.full(len(collectives), -np.inf)
    np.maximum.at(last_join, which, collectives["start_ms"])
    # A rank that has no part in a hop of dplab's tree only waits for the others.
    is_idle = is_kind(collectives, "recv") & (collectives["bucket"] >= 0) & (collectives["nbytes"] == 0)
    starts: Floats = np.where(is_idle, np.inf, last_join[which])
    return np.minimum(starts, collectives["end_ms"])


def computing(tables: Tables) -> Intervals:
    return union(intervals_of(tables, *COMPUTE, *PAUSES), without=intervals_of(tables, "blocked"))


def exposed(tables: Tables) -> Intervals:
    """Where a collective runs and the rank computes nothing."""
    return idle_during(tables, intervals_of(tables, *COLLECTIVES), computing(tables))


def idle_during(tables: Tables, collectives: Intervals, busy: Intervals) -> Intervals:
    """Only within their own step: outside it, they run beside the compute of another."""
    bounds = tables.steps["start_ms"][collectives.row], tables.steps["end_ms"][collectives.row]
    return union(
        Intervals(collectives.row, collectives.start.clip(*bounds), collectives.end.clip(*bounds)), without=busy
    )


def _share_sent(size: int) -> list[tuple[float, float]]:
    """For each kind, the multiple of its bytes that a rank of a group sends, and that its root does."""
    share = (size - 1) / size
    special = {
        "all_reduce": (2 * share, 2 * share),
        "gather": (1, 0),
        "scatter": (0, size - 1),
        "send": (1, 1),
        "recv": (0, 0),
    }
    return [special.get(kind, (share, share)) for kind in KINDS]


def sent_bytes(tables: Tables, facts: RunMetadata) -> Floats:
    """What each rank puts on its link, by the usual ring algorithms. A group's first rank is taken as its root."""
    tables = without_paused_collectives(tables)
    spans, world_size = tables.spans[is_kind(tables.spans, *COLLECTIVES)], facts.hardware.world_size
    factors = np.array([_share_sent(len(group.ranks) or world_size) for group in tables.groups])
    roots = np.array([group.ranks[0] if group.ranks else 0 for group in tables.groups])
    sent = (
        spans["nbytes"]
        * factors[spans["group"], spans["kind"], (spans["rank"] == roots[spans["group"]]).astype(np.intp)]
    )
    rows = step_rows(tables, spans)
    totals = np.bincount(rows, sent, len(tables.steps)).astype(np.float64).round()
    if facts.origin == "imported" and world_size > 1:  # a trace may lack the sizes, or the collectives themselves
        totals[rows[(spans["nbytes"] == 0) & ~is_kind(spans, "other", "recv", "barrier")]] = np.nan
        is_unknown: NDArray[np.bool_] = np.array([own.name == UNKNOWN_GROUP for own in tables.groups])
        in_unknown: Indices = rows[is_unknown[spans["group"]]]
        totals[in_unknown] = np.nan
        totals[totals == 0] = np.nan
    return np.where(tables.steps["traced"], totals, np.nan)


def counts(tables: Tables, facts: RunMetadata) -> dict[str, NDArray[Any]]:
    """Samples and bytes, for every row of the table of steps. Unknown is NaN."""
    stored = {name: tables.steps[name] for name in ("samples", "tokens", "peak_bytes")}
    known = {name: column if column.all() else np.where(column, column, np.nan) for name, column in stored.items()}
    return known | {"sent_bytes": sent_bytes(tables, facts)}


def need_tracing(facts: RunMetadata) -> tuple[str, ...]:
    """The metrics that are unknown in a step that is not traced."""
    return *_NEED_TRACING, *(f"{phase}_ms" for phase in facts.hidden_waits)


def unblocked_ms(tables: Tables, which: NDArray[np.bool_]) -> Floats:
    """For every row of the table of steps, those spans less the time that they stood still for a collective."""
    own = Intervals(step_rows(tables, spans := tables.spans[which]), spans["start_ms"], spans["end_ms"])
    return union(own, without=intervals_of(tables, "blocked")).total(len(tables.steps))


def paused_ms(tables: Tables) -> Floats:
    return intervals_of(tables, *PAUSES).total(len(tables.steps))


def without_paused_collectives(tables: Tables) -> Tables:
    """Those of an evaluation or a checkpoint are not a step's."""
    paused = tables.spans["purpose"] == PURPOSES.index("pause")
    return replace(tables, spans=tables.spans[~paused]) if paused.any() else tables


def per_rank_step(tables: Tables, facts: RunMetadata) -> dict[str, Floats]:
    """Each time metric, for every row of the table of steps. In a step that is not traced, most are unknown."""
    rows, tables = len(tables.steps), without_paused_collectives(tables)
    comm = intervals_of(tables, *COLLECTIVES)
    joined = transfer_starts(tables.spans[is_kind(tables.spans, *COLLECTIVES)])
    transfers, busy = Intervals(comm.row, joined, comm.end), computing(tables)
    comm_ms, transfer_ms = union(comm).total(rows), union(transfers).total(rows)
    unknown = need_tracing(facts)
    wall_ms = tables.steps["end_ms"] - tables.steps["start_ms"]
    times = {
        "step_ms": wall_ms - paused_ms(tables),
        **{f"{kind}_ms": unblocked_ms(tables, is_kind(tables.spans, kind)) for kind in COMPUTE},
        "comm_ms": comm_ms,
        "transfer_ms": transfer_ms,
        "peer_wait_ms": np.maximum(comm_ms - transfer_ms, 0.0),
        "exposed_ms": idle_during(tables, comm, busy).total(rows),
        "exposed_transfer_ms": idle_during(tables, transfers, busy).total(rows),
    }
    return {
        name: np.where(tables.steps["traced"], own, np.nan) if name in unknown else own for name, own in times.items()
    }


def work_ms(times: dict[str, Floats]) -> Floats:
    """All that a rank spends on anything but waiting for communication. If not traced, the phases that are known."""
    outside_backward = np.nansum([times["data_ms"], times["forward_ms"], times["optimizer_ms"]], axis=0)
    return np.where(np.isnan(times["exposed_ms"]), outside_backward, times["step_ms"] - times["exposed_ms"])


def lateness(times: dict[str, Floats], ranks: int) -> Floats:
    """[step, rank]: how much longer than the median rank each worked."""
    work = work_ms(times).reshape(-1, ranks)
    return (work - np.quantile(work, 0.5, axis=1, method="lower", keepdims=True)).clip(0)


def breakdown(by_step: dict[str, Floats], rows: Indices, step_ms: float) -> dict[str, float]:
    """`step_ms`, shared out as the steps in `rows` are on average. What they do not show is "other"."""
    mean = {name: float(np.nan_to_num(column[rows].mean())) for name, column in by_step.items()}
    parts = {
        "compute": sum(mean[f"{kind}_ms"] for kind in COMPUTE if kind != "data"),
        "exposed transfer": mean["exposed_transfer_ms"],
        "peer wait": max(mean["exposed_ms"] - mean["exposed_transfer_ms"], 0.0),
        "data": mean["data_ms"],
    }
    parts["other"] = max(mean["step_ms"] - sum(parts.values()), 0.0)
    scale = step_ms / max(sum(parts.values()), 1e-9)
    return {name: ms * scale for name, ms in parts.items()}


def per_step(steps: Table, by_rank: dict[str, Floats], world_size: int) -> dict[str, Floats]:
    """From `per_rank_step` and `counts`, each metric's mean over ranks; for bytes, the largest rank's."""
    _, firsts, ranks = np.unique(steps["step"], return_index=True, return_counts=True)
    columns = {name: own for name, own in by_rank.items() if name not in _OF_LARGEST_RANK} | {"loss": steps["loss"]}
    means = {name: np.add.reduceat(column, firsts) / ranks for name, column in columns.items()}
    hidden = means["comm_ms"] - means["exposed_ms"]
    # With no communication there is nothing left to hide.
    overlap = np.divide(hidden, means["comm_ms"], out=np.ones_like(hidden), where=means["comm_ms"] != 0)
    means["overlap"] = overlap.clip(0, 1)
    for name in ("samples", "tokens"):
        means[f"{name}_per_s"] = means.pop(name) * world_size / means["step_ms"] * 1e3
    for name in _OF_LARGEST_RANK:
        means[name] = np.maximum.reduceat(by_rank[name], firsts).astype(np.float64)
    return means
