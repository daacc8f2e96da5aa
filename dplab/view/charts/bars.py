"""From one step of a Timeline to the bars of a Gantt chart."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dplab.costs.link import bus_factor
from dplab.timeline import metrics
from dplab.timeline.tables import COLLECTIVES, COMPUTE, DTYPES, KINDS, PAUSES, PURPOSES, Table, Tables, is_kind
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, format_ms, format_number, plural
from dplab.view.charts.lanes import RankLanes
from dplab.view.charts.layers import Layers, numbered
from dplab.view.charts.style import plain

_MOST_BARS_IN_LANE = 100
_NAMES_IN_HOVER = 5
_AXIS_SHARE_OF_LETTER = 0.009
_MOST_STRIPED_GAPS = 24
_LEAST_GAP_SHARE = 0.0005  # of the axis: about half a pixel
_LEAST_LAYER_SHARE = {False: 0.007, True: 0.07}  # in a dense lane, enough for a label


class Bar(NamedTuple):
    kind: str  # as in the legend
    start_ms: float
    end_ms: float
    y: float
    height: float
    texts: tuple[str, ...]  # longest first; the first that fits is shown
    hover: str
    buckets: Sequence[int] = ()  # that it fills or carries


def bars(run: Timeline, step: Tables, tops: dict[RankLanes, float], axis_ms: float) -> Iterator[Bar]:
    """`tops` gives the upper edge of each drawn rank's lanes."""
    origin = float(step.steps["start_ms"].min())
    collectives = step.spans[is_kind(step.spans, *COLLECTIVES)]
    joined = metrics.transfer_starts(collectives)
    exposed = metrics.exposed(step)
    members, layers = _Members(run), Layers(run.facts)
    sizes = [len(group.ranks) or run.world_size for group in step.groups]
    for lanes, top in tops.items():
        row = int(np.searchsorted(step.steps["rank"], lanes.rank))
        spans = step.spans[step.spans["rank"] == lanes.rank]
        gaps = np.stack([exposed.start, exposed.end], 1)[exposed.row == row] - origin
        gaps = gaps[gaps[:, 1] - gaps[:, 0] > axis_ms * _LEAST_GAP_SHARE]
        # Many short waits would bury the phases, so they become a strip along the lane's lower edge.
        dense = len(gaps) > _MOST_STRIPED_GAPS
        drawn = [
            *_compute(step, spans, origin, top, layers, axis_ms * _LEAST_LAYER_SHARE[dense]),
            *_exposed(gaps, *((top + 0.86, 0.26) if dense else (top + 0.5, 0.86))),
        ]
        for lane, groups in enumerate(lanes.groups, 1):
            own = (collectives["rank"] == lanes.rank) & np.isin(collectives["group"], groups)
            queued = spans[is_kind(spans, "queued") & np.isin(spans["group"], groups)]
            drawn += _communication(step, queued, collectives[own], joined[own], members, sizes, origin, top + lane)
        for bar in drawn:
            covered = gaps if bar.y < top + 1 and not dense else gaps[:0]
            yield _with_fitting_text(bar, covered, axis_ms) if bar.texts else bar


def _with_fitting_text(bar: Bar, gaps: metrics.Floats, axis_ms: float) -> Bar:
    """Text is centred, and must not reach the bar's ends or the stripes of `gaps`."""
    middle = (bar.start_ms + bar.end_ms) / 2
    room_ms = bar.end_ms - middle
    if len(gaps):
        room_ms = min(room_ms, np.maximum(gaps[:, 0] - middle, middle - gaps[:, 1]).min())
    letters = 2 * room_ms / (_AXIS_SHARE_OF_LETTER * axis_ms) - 0.6
    return bar._replace(texts=tuple(plain(text) for text in bar.texts if len(text) <= letters)[:1])


def _when(start: float, end: float) -> str:
    return f"{format_ms(end - start)}, from {start:,.2f} to {end:,.2f}"


def _compute(step: Tables, spans: Table, origin: float, top: float, layers: Layers, least_ms: float) -> Iterator[Bar]:
    full = spans[is_kind(spans, "queued") & (spans["bucket"] >= 0)]
    forwards = np.append(spans["start_ms"][is_kind(spans, "forward")], np.inf)
    for kind, name, start, end in spans[is_kind(spans, *COMPUTE, *PAUSES)][
        ["kind", "name", "start_ms", "end_ms"]
    ].tolist():
        stretches = []
        if KINDS[kind] == "backward":
            own = full[(full["start_ms"] >= start) & (full["start_ms"] < forwards[forwards > start].min())]
            stretches = layers.divide(start - origin, end - origin, own, origin, least_ms)
        text, start, end = step.names[name], start - origin, end - origin
        hover = f"<b>{plain(text)}</b><br>{_when(start, end)}"
        yield Bar(KINDS[kind].replace("_", "-"), start, end, top + 0.5, 0.86, (text,) * (not stretches), hover)
        for stretch in stretches:
            hover = f"<b>backward</b>, up to the gradients of {plain(stretch.title[:200])}"
            hover += f"<br>{_when(stretch.start_ms, stretch.end_ms)}"
            hover += f"<br>{format_bytes(stretch.nbytes)}, into {numbered('bucket', stretch.buckets)}"
            yield Bar(
                "layers", stretch.start_ms, stretch.end_ms, top + 0.5, 0.86, stretch.labels, hover, stretch.buckets
            )


def _exposed(gaps: metrics.Floats, y: float, height: float) -> Iterator[Bar]:
    for start, end in gaps.tolist():
        hover = f"<b>exposed</b>: this rank only waits for communication<br>{_when(start, end)}"
        yield Bar("exposed", start, end, y, height, (), hover)


class _Members:
    """The hover's list of parameters, which is the same on every rank."""

    def __init__(self, run: Timeline) -> None:
        self._facts = run.facts
        self._known: dict[tuple[int, int], str] = {}

    def describe(self, first: int, last: int) -> str:
        if (first, last) not in self._known:
            inside = self._facts.members(first, last)
            largest = sorted(inside, key=lambda parameter: -parameter.nbytes)[:_NAMES_IN_HOVER]
            lines = [f"{plain(parameter.title[:120])}  {format_bytes(parameter.nbytes)}" for parameter in largest]
            if len(inside) > len(largest):
                lines.append(f"and {plural(len(inside) - len(largest), 'smaller tensor')}")
            self._known[first, last] = "".join(f"<br>{line}" for line in lines)
        return self._known[first, last]


def _communication(
    step: Tables,
    queued: Table,
    collectives: Table,
    joined: metrics.Floats,
    members: _Members,
    sizes: list[int],
    origin: float,
    top: float,
) -> Iterator[Bar]:
    ready_at = dict(zip(queued["order"].tolist(), queued["start_ms"].tolist(), strict=True))
    groups = _groups(collectives, joined)
    tracks, hops = _tracks(groups), Counter[int]()
    height = 0.72 / (1 + any(tracks))
    for group, track in zip(groups, tracks, strict=True):
        head, kind = group[0], KINDS[group[0].kind]
        hops[head.bucket] += len(group)  # of a ring or tree
        start, end = min(own.start_ms for own in group) - origin, max(own.end_ms for own in group) - origin
        join, nbytes = max(head.joined - origin, start), sum(own.nbytes for own in group)
        ready = min(ready_at.get(head.order, np.inf) - origin, start)
        inside = range(head.bucket, group[-1].bucket + 1) if head.bucket >= 0 else range(0)
        title = numbered("bucket", inside) if inside else step.names[head.name]
        size = f" of {format_bytes(nbytes)} {DTYPES[head.dtype]}".rstrip() * bool(nbytes)
        size += f" {'to' if kind == 'send' else 'from'} rank {head.peer}" * (head.peer >= 0)
        hover = f"<b>{plain(title)}</b>: {f'{len(group)} × ' * (len(group) > 1)}{kind}{size}<br>{_when(start, end)}"
        hover += f"<br>called from {plain(step.names[head.site - 1])}" if head.site else ""
        hover += f"<br>queued {format_ms(start - ready)}, peer wait {format_ms(join - start)}"
        hover += f"<br>transfer {format_ms(end - join)}"
        if end > join and len(group) == 1 and (on_bus := nbytes * bus_factor(kind, sizes[head.group])):
            hover += f", bus {format_number(on_bus / (end - join) / 1e6)} GB/s"
        hover += members.describe(inside[0], inside[-1]) if inside else ""
        y = top + 0.24 + (track + 0.5) * height
        if ready < start:
            yield Bar("queued", ready, start, top + 0.1, 0.16, (), hover, inside)
        if start < join:
            yield Bar("peer wait", start, join, y, height, (), hover, inside)
        if end == start:  # as on one rank, in a prediction
            continue
        if inside:
            labels = (f"hop {hops[head.bucket]}", "") if kind in ("send", "recv") else (str(head.bucket),)
            yield Bar("transfer", join, end, y, height, labels, hover, inside)
        else:
            is_gradient = PURPOSES[head.purpose] == "gradients"  # as between HSDP's nodes
            yield Bar("transfer" if is_gradient else "other transfer", join, end, y, height, (title,), hover)


class _Collective(NamedTuple):
    order: int
    start_ms: float
    end_ms: float
    kind: int
    name: int
    nbytes: int
    bucket: int
    group: int
    dtype: int
    peer: int
    site: int
    purpose: int
    joined: float


def _groups(collectives: Table, joined: metrics.Floats) -> list[list[_Collective]]:
    """Each collective alone, or where there are more than a lane can show, runs of neighbours."""
    columns = [collectives[name].tolist() for name in _Collective._fields[:-1]]
    crowded = len(collectives) > _MOST_BARS_IN_LANE
    widest = np.ptp(collectives["end_ms"]) / _MOST_BARS_IN_LANE * 1.5 if crowded else -np.inf
    groups: list[list[_Collective]] = []
    for own in sorted(map(_Collective, *columns, joined.tolist(), strict=True), key=lambda own: own.start_ms):
        head = groups[-1][0] if groups else None
        follows = head and head.kind == own.kind and (own.bucket >= head.bucket >= 0 or own.bucket == head.bucket)
        if head and follows and own.end_ms - head.start_ms < widest:
            groups[-1].append(own)
        else:
            groups.append([own])
    return groups


def _tracks(groups: list[list[_Collective]]) -> list[int]:
    """gloo runs two collectives at once. The lane is then split, so that neither hides the other.

    So is a crowded lane of two kinds, such as FSDP's gathers and reductions.
    """
    with_gradients = [int(group[0].bucket >= 0) for group in groups]
    if min(sum(with_gradients), len(groups) - sum(with_gradients)) > _MOST_STRIPED_GAPS // 2:
        return with_gradients
    tracks, free = [], [-np.inf, -np.inf]
    for group in groups:
        tracks.append(track := int(min(own.start_ms for own in group) < free[0] - 1e-6 and free[1] < free[0]))
        free[track] = max(own.end_ms for own in group)
    return tracks
