"""A trace's collectives: which, how large, when launched, and when they ran."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from dplab.io.traces.events import Event, Events

_KINDS = {
    "allreduce": "all_reduce",
    "reducescatter": "reduce_scatter",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{kind: kind for kind in ("broadcast", "reduce", "gather", "scatter", "send", "recv")},
}
# By the names of both C++ and torch, without case or namespace.
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "half": ("float16", 2),
    "bfloat16": ("bfloat16", 2),
    "int": ("int32", 4),
    "long": ("int64", 8),
    "long int": ("int64", 8),
    **dict.fromkeys(("byte", "char", "bool", "unsigned char", "signed char"), ("uint8", 1)),
}


class Size(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    nbytes: int


class Traced(NamedTuple):
    kind: str
    launch: float
    start: float
    end: float
    size: Size | None
    group_size: int | None


class Enclosing:
    """Finds the event that holds a moment, among events that do not nest."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events, self._starts = events, [event.start for event in events]

    def at(self, time: float, thread: int | str | None = None) -> Event | None:
        position = bisect_right(self._starts, time)
        # Another thread's event may have started in between.
        for event in reversed(self._events[max(position - 4, 0) : position]):
            if time <= event.end and thread in (None, event.thread):
                return event
        return None


def _size(shape: Any, dtype: Any) -> Size | None:
    known = _DTYPES.get(str(dtype).removeprefix("c10::").lower())
    if not known or not isinstance(shape, list) or not all(isinstance(length, int) for length in shape):
        return None
    return Size(tuple(shape), known[0], math.prod(shape) * known[1])


def first_input(arguments: dict[str, Any]) -> Size | None:
    """Present if the trace was made with record_shapes=True."""
    shapes, dtypes = (arguments.get(key) or arguments.get(key.capitalize()) for key in ("Input Dims", "Input type"))
    return _size(shapes[0], dtypes[0]) if shapes and dtypes else None


def _kind(*names: str) -> str:
    for name in names:
        letters = re.sub("[^a-z]", "", name.lower())
        if kind := next((kind for word, kind in _KINDS.items() if word in letters and "sendrecv" not in letters), None):
            return kind
    return "other"


def collectives(events: Events, world_size: int) -> list[Traced]:
    """In launch order."""
    return sorted(
        [*_on_gpu(events, world_size), *_on_gloo(events, world_size)], key=lambda own: (own.launch, own.start)
    )


def _whole(kind: str, size: Size | None, ranks: int) -> Size | None:
    """An all-gather's input is one rank's part."""
    return size._replace(nbytes=size.nbytes * ranks) if size and kind == "all_gather" else size


def _on_gpu(events: Events, world_size: int) -> list[Traced]:
    annotations, records = Enclosing(events.host["nccl"]), Enclosing(events.host["comms"])
    found = []
    for kernel, launch, thread in events.nccl_kernels:
        # The launch's thread is not always numbered as the operators' are.
        annotation, record = (own.at(launch, thread) or own.at(launch) for own in (annotations, records))
        facts = (record.arguments() if record else {}) | kernel.arguments()
        # A kernel's own name comes last: a SendRecv or Generic kernel can be any collective.
        kind = _kind(
            annotation.name if annotation else "", str(facts.get("Collective name", "")), kernel.name.partition("(")[0]
        )
        group_size = facts.get("Group size") or None
        elements = max(facts.get("In msg nelems", 0), facts.get("Out msg nelems", 0))
        size = _size([elements], facts.get("dtype")) if elements else None
        if annotation and not size:
            size = _whole(kind, first_input(annotation.arguments()), group_size or world_size)
        found.append(Traced(kind, launch, kernel.start, kernel.end, size, group_size))
    return found


def _on_gloo(events: Events, world_size: int) -> list[Traced]:
    """gloo's threads note a collective when they run it; the operator that queued it gives its launch."""
    ran: defaultdict[str, list[Event]] = defaultdict(list)
    launched: defaultdict[str, list[Event]] = defaultdict(list)
    for by_kind, role in ((ran, "gloo"), (launched, "c10d")):
        for event in events.host[role]:
            by_kind[_kind(event.name)].append(event)
    found = []
    for kind, own in ran.items():
        queuing = launched[kind] if len(launched[kind]) == len(own) else own
        for event, launch in zip(own, queuing, strict=True):
            size = _whole(kind, first_input(event.arguments()), world_size)
            found.append(Traced(kind, min(launch.start, event.start), event.start, event.end, size, None))
    return found
