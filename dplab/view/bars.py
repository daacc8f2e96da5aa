"""From one step of a Timeline to the bars of a Gantt chart."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dplab.core import metrics
from dplab.core.link import bus_factor
from dplab.core.tables import COLLECTIVES, COMPUTE, KINDS, Table, Tables, is_kind
from dplab.core.timeline import Timeline
from dplab.core.units import format_bytes, format_ms, format_number, plural
from dplab.view.style import plain

MOST_RANKS = 8
RANK_HEIGHT = 2.3  # a compute lane, a communication lane and a gap, in lanes
_MOST_BARS_IN_LANE = 100
_NAMES_IN_HOVER = 5
_AXIS_SHARE_OF_LETTER = 0.009


class Bar(NamedTuple):
    trace: str
    start_ms: float
    end_ms: float
    y: float
    height: float
    text: str
    hover: str
    buckets: tuple[int, int] | None = None  # first and last


def lanes(run: Timeline, step: Tables) -> dict[int, tuple[str, str]]:
    """The ranks to draw, with the names of their two lanes. Of many, two say more than all."""
    ranks = step.steps["rank"].tolist()
    if run.world_size > 2 and run.facts.origin == "predicted" and _all_alike(step):
        return {ranks[0]: ("all ranks", "")}
    if run.world_size <= MOST_RANKS:
        return {rank: (f"rank {rank}", "") for rank in ranks}
    times = metrics.per_rank_step(step)
    by_work = np.argsort(times["data_ms"] + times["forward_ms"] + times["backward_ms"], kind="stable")
    roles = {by_work[len(ranks) // 2]: "typical", by_work[-1]: "slowest"}
    return {ranks[row]: (role, f"(rank {ranks[row]})") for row, role in roles.items()}


def _all_alike(step: Tables) -> bool:
    """Every rank of a prediction has the same number of spans."""
    times = np.stack([step.spans[edge].reshape(len(step.steps), -1) for edge in ("start_ms", "end_ms")], 1)
    return bool((times == times[0]).all())


def bars(run: Timeline, step: Tables, tops: dict[int, float], axis_ms: float) -> Iterator[Bar]:
    """`tops` gives the upper edge of each drawn rank's lanes."""
    origin = float(step.steps["start_ms"].min())
    collectives = step.spans[is_kind(step.spans, *COLLECTIVES)]
    joined = metrics.transfer_starts(collectives)
    exposed = metrics.exposed(step)
    members = _Members(run)
    for row, rank in enumerate(step.steps["rank"].tolist()):
        if rank not in tops:
            continue
        spans, own = step.spans[step.spans["rank"] == rank], collectives["rank"] == rank
        gaps = list(
            zip(exposed.start[exposed.row == row].tolist(), exposed.end[exposed.row == row].tolist(), strict=True)
        )
        drawn = [
            *_compute(step, spans, origin, tops[rank]),
            *_exposed(gaps, origin, tops[rank], axis_ms),
            *_communication(step, spans, collectives[own], joined[own], members, origin, tops[rank] + 1),
        ]
        for bar in drawn:
            half_ms, middle = (
                (len(bar.text) + 0.6) * _AXIS_SHARE_OF_LETTER * axis_ms / 2,
                (bar.start_ms + bar.end_ms) / 2,
            )
            covered = bar.trace in COMPUTE and any(
                a - origin < middle + half_ms and b - origin > middle - half_ms for a, b in gaps
            )
            yield bar._replace(text="") if covered or middle + half_ms > bar.end_ms else bar


def _when(start: float, end: float) -> str:
    return f"{format_ms(end - start)}, from {start:,.2f} to {end:,.2f}"


def _compute(step: Tables, spans: Table, origin: float, top: float) -> Iterator[Bar]:
    for kind, name, start, end in spans[is_kind(spans, *COMPUTE)][["kind", "name", "start_ms", "end_ms"]].tolist():
        text, start, end = plain(step.names[name]), start - origin, end - origin
        yield Bar(KINDS[kind], start, end, top + 0.5, 0.86, text, f"<b>{text}</b><br>{_when(start, end)}")


def _exposed(gaps: list[tuple[float, float]], origin: float, top: float, axis_ms: float) -> Iterator[Bar]:
    longest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[:_MOST_BARS_IN_LANE]
    for start, end in ((start - origin, end - origin) for start, end in longest if end - start > axis_ms / 2000):
        hover = f"<b>exposed</b>: this rank only waits for communication<br>{_when(start, end)}"
        yield Bar("exposed", start, end, top + 0.5, 0.86, "", hover)


class _Members:
    """The hover's list of parameters, which is the same on every rank."""

    def __init__(self, run: Timeline) -> None:
        self.world_size = run.world_size
        self._facts = run.facts
        self._known: dict[tuple[int, int], str] = {}

    def describe(self, first: int, last: int) -> str:
        if (first, last) not in self._known:
            inside = [self._facts.parameters[i] for bucket in self._facts.buckets[first : last + 1] for i in bucket]
            largest = sorted(inside, key=lambda parameter: -parameter.nbytes)[:_NAMES_IN_HOVER]
            lines = [f"{plain(parameter.title[:120])}  {format_bytes(parameter.nbytes)}" for parameter in largest]
            if len(inside) > len(largest):
                lines.append(f"and {plural(len(inside) - len(largest), 'smaller tensor')}")
            self._known[first, last] = "".join(f"<br>{line}" for line in lines)
        return self._known[first, last]


def _communication(
    step: Tables, spans: Table, collectives: Table, joined: metrics.Floats, members: _Members, origin: float, top: float
) -> Iterator[Bar]:
    queued = spans[is_kind(spans, "queued")]
    ready_at = dict(zip(queued["order"].tolist(), queued["start_ms"].tolist(), strict=True))
    groups = _groups(collectives, joined)
    tracks = _tracks(groups)
    height = 0.72 / (1 + any(tracks))
    for group, track in zip(groups, tracks, strict=True):
        head, kind = group[0], KINDS[group[0].kind]
        start, end = min(own.start for own in group) - origin, max(own.end for own in group) - origin
        join, nbytes = max(head.joined - origin, start), sum(own.nbytes for own in group)
        ready = min(ready_at.get(head.order, np.inf) - origin, start)
        title, inside = plain(step.names[head.name]), None
        if head.bucket >= 0:
            inside = head.bucket, group[-1].bucket
            title = title if inside[0] == inside[1] else f"buckets {inside[0]} to {inside[1]}"
        size = f" of {format_bytes(nbytes)}" * bool(nbytes)
        hover = f"<b>{title}</b>: {f'{len(group)} × ' * (len(group) > 1)}{kind}{size}<br>{_when(start, end)}"
        hover += f"<br>queued {format_ms(start - ready)}, peer wait {format_ms(join - start)}, "
        hover += f"transfer {format_ms(end - join)}"
        if end > join and len(group) == 1 and (on_bus := nbytes * bus_factor(kind, members.world_size)):
            hover += f"<br>bus bandwidth {format_number(on_bus / (end - join) / 1e6)} GB/s"
        hover += members.describe(*inside) if inside else ""
        y = top + 0.24 + (track + 0.5) * height
        if ready < start:
            yield Bar("queued", ready, start, top + 0.1, 0.16, "", hover, inside)
        if start < join:
            yield Bar("peer wait", start, join, y, height, "", hover, inside)
        if end == start:  # as on one rank, in a prediction
            continue
        if inside:
            yield Bar("transfer", join, end, y, height, str(head.bucket), hover, inside)
        else:
            yield Bar("other transfer", join, end, y, height, title, hover)


class _Collective(NamedTuple):
    order: int
    start: float
    end: float
    kind: int
    name: int
    nbytes: int
    bucket: int
    joined: float


def _groups(collectives: Table, joined: metrics.Floats) -> list[list[_Collective]]:
    """Each collective alone, or where there are more than a lane can show, runs of neighbours."""
    columns = [
        collectives[name].tolist() for name in ("order", "start_ms", "end_ms", "kind", "name", "nbytes", "bucket")
    ]
    crowded = len(collectives) > _MOST_BARS_IN_LANE
    widest = np.ptp(collectives["end_ms"]) / _MOST_BARS_IN_LANE * 1.5 if crowded else -np.inf
    groups: list[list[_Collective]] = []
    for own in sorted(map(_Collective, *columns, joined.tolist())):
        head = groups[-1][0] if groups else None
        follows = head and head.kind == own.kind and (own.bucket >= head.bucket >= 0 or own.bucket == head.bucket)
        if head and follows and own.end - head.start < widest:
            groups[-1].append(own)
        else:
            groups.append([own])
    return groups


def _tracks(groups: list[list[_Collective]]) -> list[int]:
    """gloo runs two collectives at once. The lane is then split, so that neither hides the other."""
    tracks, free = [], [-np.inf, -np.inf]
    for group in groups:
        tracks.append(track := int(min(own.start for own in group) < free[0] - 1e-6 and free[1] < free[0]))
        free[track] = max(own.end for own in group)
    return tracks
