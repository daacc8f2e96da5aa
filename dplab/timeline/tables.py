"""The two tables behind every Timeline, and the rows that fill them."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COMPUTE = ("data", "forward", "backward", "copy_out", "optimizer")
COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
    "all_to_all",
    "other",
)
# `blocked` lies inside a compute span, where that stood still for a collective.
# Saved runs store positions in this tuple: only ever append to it.
KINDS = (*COMPUTE, "blocked", "queued", *COLLECTIVES)
KIND = {kind: code for code, kind in enumerate(KINDS)}

_SPANS_IN_PIECE = 50_000

Table = NDArray[Any]

STEP_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("start_ms", "<f8"), ("end_ms", "<f8"), ("loss", "<f8"),
     ("samples", "<i8"), ("peak_bytes", "<i8"), ("batch_hash", "<u4"), ("weights_hash", "<u4")]
)  # fmt: skip
SPAN_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("kind", "u1"), ("name", "<i4"), ("start_ms", "<f8"),
     ("end_ms", "<f8"), ("nbytes", "<i8"), ("bucket", "<i4"), ("order", "<i4")]
)  # fmt: skip


class Span(NamedTuple):
    kind: str
    name: str
    start_ms: float
    end_ms: float
    nbytes: int = 0
    bucket: int = -1
    order: int = -1  # a collective's place in its step, the same on every rank


class RankStep(NamedTuple):
    rank: int
    step: int
    start_ms: float
    end_ms: float
    spans: list[Span]
    loss: float = float("nan")
    # In these four, 0 stands for unknown.
    samples: int = 0
    peak_bytes: int = 0
    batch_hash: int = 0
    weights_hash: int = 0


@dataclass(frozen=True)
class Tables:
    """`steps` is sorted by step, then rank; `spans` likewise. A span's name is an index into `names`."""

    steps: Table
    spans: Table
    names: tuple[str, ...]

    @classmethod
    def of(cls, rank_steps: Iterable[RankStep], names: dict[str, int] | None = None) -> "Tables":
        """`names` gives the codes of names that are already known, and gains the new ones."""
        names = {} if names is None else names
        steps, spans = [], []
        for rank, step, start, end, own, *rest in sorted(rank_steps, key=lambda row: (row.step, row.rank)):
            steps.append((rank, step, start, end, *rest))
            spans += [(rank, step, KIND[s[0]], names.setdefault(s[1], len(names)), *s[2:]) for s in own]
        return cls(np.array(steps, STEP_ROW), np.array(spans, SPAN_ROW), tuple(names))

    def only(self, step: int) -> "Tables":
        return self._between(step, step + 1)

    def last(self, count: int) -> "Tables":
        numbers = np.unique(self.steps["step"])
        return self._between(int(numbers[-count:][0]), int(numbers[-1]) + 1)

    def provisional(self) -> NDArray[np.bool_]:
        """For each span, whether it is of a bucket from before DDP's rebuild."""
        return np.array([name.startswith("provisional") for name in self.names], bool)[self.spans["name"]]

    def pieces(self) -> list["Tables"]:
        """Runs of whole steps, with a bounded number of spans in each."""
        starts = np.unique([self.steps["step"][0], *self.spans["step"][::_SPANS_IN_PIECE]]).tolist()
        ends = [*starts[1:], int(self.steps["step"][-1]) + 1]
        return [self._between(first, end) for first, end in zip(starts, ends, strict=True)]

    def _between(self, first: int, end: int) -> "Tables":
        def rows(table: Table) -> Table:
            # NumPy's own search would first copy the whole column.
            return table[bisect_left(table["step"], first) : bisect_left(table["step"], end)]

        return Tables(rows(self.steps), rows(self.spans), self.names)


def is_kind(spans: Table, *kinds: str) -> NDArray[np.bool_]:
    wanted = np.zeros(len(KINDS), bool)
    wanted[[KIND[kind] for kind in kinds]] = True
    return wanted[spans["kind"]]
