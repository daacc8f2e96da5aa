"""The two tables behind every Timeline, and the rows that fill them."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
    "barrier",
)
# `blocked` lies inside a compute span, where that stood still for a collective.
# Saved runs store positions in this tuple: only ever append to it.
KINDS = (*COMPUTE, "blocked", "queued", *COLLECTIVES)
KIND = {kind: code for code, kind in enumerate(KINDS)}

# These too are stored by position. The first stands for unknown.
PURPOSES = ("", "gradients", "weights", "buffers", "internal", "own")
DTYPES = ("", "float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8", "int8", "int16", "bool",
          "complex64", "complex128", "float8_e4m3fn", "float8_e5m2")  # fmt: skip
_PURPOSE, _DTYPE = ({name: code for code, name in enumerate(names)} for names in (PURPOSES, DTYPES))

_FEWEST_TRACED = 5
_SPANS_IN_PIECE = 50_000

Table = NDArray[Any]

STEP_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("start_ms", "<f8"), ("end_ms", "<f8"), ("loss", "<f8"),
     ("samples", "<i8"), ("peak_bytes", "<i8"), ("batch_hash", "<u4"), ("weights_hash", "<u4"), ("traced", "?")]
)  # fmt: skip
SPAN_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("kind", "u1"), ("name", "<i4"), ("start_ms", "<f8"),
     ("end_ms", "<f8"), ("nbytes", "<i8"), ("bucket", "<i4"), ("order", "<i4"),
     ("group", "<u2"), ("dtype", "u1"), ("purpose", "u1"), ("peer", "<i4")]
)  # fmt: skip


class Group(NamedTuple):
    """A process group. Two with the same ranks still have their own queues, so the name counts too."""

    name: str
    ranks: tuple[int, ...]


ALL_RANKS = Group("", ())  # the default group


class Span(NamedTuple):
    kind: str
    name: str
    start_ms: float
    end_ms: float
    nbytes: int = 0
    bucket: int = -1
    order: int = -1  # a collective's sequence number in its group and step, the same on every rank
    group: Group = ALL_RANKS
    dtype: str = ""
    purpose: str = ""
    peer: int = -1  # the other end of a send or receive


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
    traced: bool = True  # else its spans hold only the collectives that blocked the host


@dataclass(frozen=True)
class Tables:
    """`steps` is sorted by step, then rank; `spans` likewise. A span's name and group are indices into these."""

    steps: Table
    spans: Table
    names: tuple[str, ...]
    groups: tuple[Group, ...] = (ALL_RANKS,)

    @classmethod
    def of(
        cls, rank_steps: Iterable[RankStep], names: dict[str, int] | None = None, groups: dict[Group, int] | None = None
    ) -> "Tables":
        """`names` and `groups` give the codes of those that are already known, and gain the new ones."""
        names, groups = {} if names is None else names, groups or {ALL_RANKS: 0}
        steps, spans = [], []
        for rank, step, start, end, own, *rest in sorted(rank_steps, key=lambda row: (row.step, row.rank)):
            steps.append((rank, step, start, end, *rest))
            spans += [
                (
                    rank, step, KIND[kind], names.setdefault(name, len(names)), a, b, nbytes, bucket, order,
                    groups.setdefault(group, len(groups)), _DTYPE.get(dtype, 0), _PURPOSE[purpose], peer,
                )
                for kind, name, a, b, nbytes, bucket, order, group, dtype, purpose, peer in own
            ]  # fmt: skip
        return cls(np.array(steps, STEP_ROW), np.array(spans, SPAN_ROW), tuple(names), tuple(groups))

    def only(self, step: int) -> "Tables":
        return self._between(step, step + 1)

    def among(self, numbers: ArrayLike) -> "Tables":
        steps, spans = (table[np.isin(table["step"], numbers)] for table in (self.steps, self.spans))
        return replace(self, steps=steps, spans=spans)

    def last_traced(self, count: int) -> "Tables":
        """The traced among the last `count` steps, or a few from before. If no step was traced, all `count`."""
        traced = np.unique(self.steps["step"][self.steps["traced"]])
        if self.steps["traced"].all() or not len(traced):
            return self.last(count)
        recent = int(np.count_nonzero(traced > self.steps["step"][-1] - count))
        return self.among(traced[-max(recent, _FEWEST_TRACED) :])

    def group_ranks(self, world_size: int) -> list[tuple[int, ...]]:
        return [group.ranks or tuple(range(world_size)) for group in self.groups]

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

        return replace(self, steps=rows(self.steps), spans=rows(self.spans))


def is_kind(spans: Table, *kinds: str) -> NDArray[np.bool_]:
    wanted = np.zeros(len(KINDS), bool)
    wanted[[KIND[kind] for kind in kinds]] = True
    return wanted[spans["kind"]]
