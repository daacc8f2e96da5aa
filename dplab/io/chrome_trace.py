"""A run in the Trace Event Format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from typing import Any

import msgspec

from dplab.io.atomic import write_atomically
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import COLLECTIVES, KINDS, Tables

_LANES = ("step", "compute", "blocked", "comm", "queued")
_TRACKS_IN_LANE = 1000


def write_trace(facts: RunMetadata, tables: Tables, path: str | PathLike[str]) -> None:
    document = {
        "traceEvents": list(_events(facts, tables)),
        "displayTimeUnit": "ms",
        "otherData": {"source": facts.source},
    }
    write_atomically(path, [msgspec.json.encode(document)])


def _events(facts: RunMetadata, tables: Tables) -> Iterator[dict[str, Any]]:
    slices: list[tuple[Any, ...]] = [
        (start, end, rank, "step", "step", f"step {step}", {}) for rank, step, start, end, *_ in tables.steps.tolist()
    ]
    for rank, step, code, name, start, end, nbytes, _, _, group, *_ in tables.spans.tolist():
        kind = KINDS[code]
        lane = "comm" if kind in COLLECTIVES else kind if kind in _LANES else "compute"
        arguments = {"step": step, "bytes": nbytes} | ({"ranks": tables.groups[group].ranks} if group else {})
        slices.append((start, end, rank, lane, kind, tables.names[name], arguments))
    # Slices of one track must nest, so those that overlap go on tracks of their own.
    free_from: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for start, end, rank, lane, kind, name, arguments in sorted(slices, key=lambda row: row[:2]):
        tracks, start_ns, end_ns = free_from[rank, lane], round(start * 1e6), round(end * 1e6)
        track = next((number for number, free in enumerate(tracks) if free <= start_ns), len(tracks))
        tracks[track : track + 1] = [end_ns]
        place = {"pid": rank + 1, "tid": 1 + _LANES.index(lane) * _TRACKS_IN_LANE + track}
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        yield {"ph": "X", "cat": kind, "name": name, "args": arguments} | place | times
    for (rank, lane), tracks in free_from.items():
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank} ({facts.source})"}}
        for track in range(len(tracks)):
            tid = 1 + _LANES.index(lane) * _TRACKS_IN_LANE + track
            yield {"ph": "M", "name": "thread_name", "pid": rank + 1, "tid": tid, "args": {"name": lane}}
