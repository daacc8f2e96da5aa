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
_Tracks = defaultdict[tuple[int, str], list[int]]  # by rank and lane, the ns from which each track is free


def write_trace(facts: RunMetadata, tables: Tables, path: str | PathLike[str]) -> None:
    write_atomically(path, _chunks(facts, tables))


def _chunks(facts: RunMetadata, tables: Tables) -> Iterator[bytes]:
    """A few steps at a time, so that a long run takes no more memory than a short one."""
    encode = msgspec.json.encode
    yield b'{"displayTimeUnit":"ms","otherData":%b,"traceEvents":[' % encode({"source": facts.source})
    free_from: _Tracks = defaultdict(list)
    for piece in tables.pieces():
        yield from (encode(event) + b"," for event in _slices(piece, free_from))
    yield b",".join(map(encode, _names(facts, free_from))) + b"]}"


def _slices(tables: Tables, free_from: _Tracks) -> Iterator[dict[str, Any]]:
    slices: list[tuple[Any, ...]] = [
        (start, end, rank, "step", "step", f"step {step}", {}) for rank, step, start, end, *_ in tables.steps.tolist()
    ]
    for rank, step, code, name, start, end, nbytes, _, _, group, *_ in tables.spans.tolist():
        kind = KINDS[code]
        lane = "comm" if kind in COLLECTIVES else kind if kind in _LANES else "compute"
        arguments = {"step": step, "bytes": nbytes} | ({"ranks": tables.groups[group].ranks} if group else {})
        slices.append((start, end, rank, lane, kind, tables.names[name], arguments))
    # Slices of one track must nest, so those that overlap go on tracks of their own.
    for start, end, rank, lane, kind, name, arguments in sorted(slices, key=lambda row: row[:2]):
        tracks, start_ns, end_ns = free_from[rank, lane], round(start * 1e6), round(end * 1e6)
        track = next((number for number, free in enumerate(tracks) if free <= start_ns), len(tracks))
        tracks[track : track + 1] = [end_ns]
        place = {"pid": rank + 1, "tid": 1 + _LANES.index(lane) * _TRACKS_IN_LANE + track}
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        yield {"ph": "X", "cat": kind, "name": name, "args": arguments} | place | times


def _names(facts: RunMetadata, free_from: _Tracks) -> Iterator[dict[str, Any]]:
    for (rank, lane), tracks in free_from.items():
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank} ({facts.source})"}}
        for track in range(len(tracks)):
            tid = 1 + _LANES.index(lane) * _TRACKS_IN_LANE + track
            yield {"ph": "M", "name": "thread_name", "pid": rank + 1, "tid": tid, "args": {"name": lane}}
