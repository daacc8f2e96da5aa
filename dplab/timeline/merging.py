"""Several ranks' tables as one, on one clock."""

from collections.abc import Hashable, Mapping
from functools import reduce
from itertools import product

import numpy as np

from dplab.timeline.metrics import Floats, collective_keys
from dplab.timeline.tables import Table, Tables, is_kind

_EDGES = ("start_ms", "end_ms")
_STEPS_FOR_EACH_OFFSET = 100  # clocks drift, so a long run gets a new offset this often


def merge(parts: Mapping[int, Tables], clocks: Mapping[int, Hashable]) -> tuple[Tables, float | None]:
    """The steps that all ranks have, starting at 0 ms, and the bound on the alignment's error in ms.

    The bound is None if some clock had no collective to be aligned by.
    """
    ranks = sorted(parts)
    common = reduce(np.intersect1d, (parts[rank].steps["step"] for rank in ranks))
    names = {name: code for code, name in enumerate(dict.fromkeys(n for rank in ranks for n in parts[rank].names))}
    groups = {own: code for code, own in enumerate(dict.fromkeys(g for rank in ranks for g in parts[rank].groups))}
    merged: list[Tables] = []
    errors = []
    offsets: dict[Hashable, tuple[Floats, Floats]] = {clocks[ranks[0]]: (np.zeros(1), np.zeros(1))}
    for rank in ranks:
        own = parts[rank].among(common)
        codes = np.array([names[name] for name in own.names], np.int32)
        for table in (own.spans, own.events):
            table["name"] = codes[table["name"]]
        own.spans["site"] = np.concatenate(([0], codes + 1))[own.spans["site"]]
        own.spans["group"] = np.array([groups[group] for group in own.groups], np.uint16)[own.spans["group"]]
        if clocks[rank] not in offsets and len(common):
            at, offset, error = _offsets(merged[0].spans, own.spans)
            if error is None:  # all that is left is to let the first steps start together
                at, offset = np.zeros(1), own.steps["start_ms"][:1] - merged[0].steps["start_ms"][0]
            offsets[clocks[rank]] = at, offset
            errors.append(error)
        if clocks[rank] != clocks[ranks[0]] and len(common):
            for table, column in product((own.steps, own.spans), _EDGES):
                table[column] -= np.interp(table[column], *offsets[clocks[rank]])
        merged.append(own)
    origin = min((own.steps["start_ms"][0] for own in merged if len(own.steps)), default=0.0)
    traced = np.all([own.steps["traced"] for own in merged], axis=0)
    for own in merged:
        own.steps["traced"] = traced
    steps, spans, events = (
        _interleaved([getattr(own, name) for own in merged]) for name in ("steps", "spans", "events")
    )
    for table, column in product((steps, spans), _EDGES):
        table[column] -= origin
    tables = Tables(steps, spans, tuple(names), tuple(groups), events)
    return tables, None if None in errors else max(filter(None, errors), default=0.0)


def _interleaved(tables: list[Table]) -> Table:
    """Sorted by step, then rank."""
    dtype = tables[0].dtype
    steps = np.concatenate([table["step"] for table in tables])
    # As plain bytes, NumPy moves a row at once and not field by field.
    rows = np.concatenate([table.view(f"V{dtype.itemsize}") for table in tables])
    return rows[np.argsort(steps, kind="stable")].view(dtype)


def _offsets(reference: Table, own: Table) -> tuple[Floats, Floats, float | None]:
    """How far this clock is ahead of the reference's, at some of its own times.

    No rank can finish a collective that needs everyone before another has started it. That bounds the offset
    from both sides. Within the bounds, ranks are taken to finish together.
    """
    theirs, ours = (table[is_kind(table, "all_reduce", "all_gather", "reduce_scatter")] for table in (reference, own))
    their_keys, our_keys = np.split(collective_keys(np.concatenate([theirs, ours])), [len(theirs)])
    _, their_rows, our_rows = np.intersect1d(their_keys, our_keys, return_indices=True)
    theirs, ours = theirs[their_rows], ours[our_rows]
    if not len(ours):
        return np.zeros(0), np.zeros(0), None
    windows = (ours["step"] - ours["step"][0]) // _STEPS_FOR_EACH_OFFSET
    edges = np.flatnonzero(np.diff(windows)) + 1
    at, offsets, errors = [], [], []
    for other, mine in zip(np.split(theirs, edges), np.split(ours, edges), strict=True):
        low, high = (mine["start_ms"] - other["end_ms"]).max(), (mine["end_ms"] - other["start_ms"]).min()
        apart = mine["end_ms"] - other["end_ms"]
        offset = float(np.clip(float(np.median(apart)), *sorted((low, high))))
        if low <= 0 <= high:  # nothing says that the clocks differ
            offset = 0.0
        at.append(np.median(mine["end_ms"]))
        offsets.append(offset)
        errors.append(max(abs(offset - low), abs(high - offset)))
    return np.array(at), np.array(offsets), float(max(errors))


def alignment_notes(error_ms: float | None, ranks: int, world_size: int) -> list[str]:
    notes = []
    if error_ms is None:
        notes.append("The hosts' clocks could not be aligned, for want of a common collective: ignore peer wait.")
    elif error_ms:
        notes.append(f"The ranks' clocks are aligned to within {error_ms:.2g} ms, by their common collectives.")
    if ranks < world_size:
        notes.append(
            f"This has {ranks} of the {world_size} ranks, so transfer includes waiting for the others. "
            "Put all ranks' files in one folder to tell the two apart."
        )
    return notes
