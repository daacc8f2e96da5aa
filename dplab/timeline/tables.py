"""The tables behind every Timeline, and the rows that fill them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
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
# What a loop does between its steps. `setup` comes before the first, and after the last.
PAUSES = ("evaluation", "checkpoint", "setup")
# `blocked` lies inside a compute span, where that stood still for a collective.
# Saved runs store positions in this tuple: only ever append to it.
KINDS = (*COMPUTE, "blocked", "queued", *COLLECTIVES, *PAUSES)
KIND = {kind: code for code, kind in enumerate(KINDS)}

# These too are stored by position. The first stands for unknown.
PURPOSES = ("", "gradients", "weights", "buffers", "internal", "own", "batch_norm", "pause", "row_mask")
DTYPES = ("", "float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8", "int8", "int16", "bool",
          "complex64", "complex128", "float8_e4m3fn", "float8_e5m2")  # fmt: skip
ROW_MASK = "rows looked up"  # the name of the all-reduce by which split_embeddings agrees on them
_PURPOSE, _DTYPE = ({name: code for code, name in enumerate(names)} for names in (PURPOSES, DTYPES))

# What happened within a phase. Their `value` is in ms, but for the counts of `alloc_retry` and `bad_loss`.
#   gc, compile   the host did this
#   sample        the host was found at the line `name`, which stands for this much time
#   sync          the host waited for the device, in the call `name`
#   lead          how far the host was ahead of the device when the phase ended
#   idle          the device had nothing to run
EVENTS = ("gc", "compile", "sample", "sync", "lead", "idle", "alloc_retry", "bad_loss")
EVENT = {kind: code for code, kind in enumerate(EVENTS)}

_FEWEST_TRACED = 5
_SPANS_IN_PIECE = 50_000

Table = NDArray[Any]

STEP_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("start_ms", "<f8"), ("end_ms", "<f8"), ("loss", "<f8"),
     ("samples", "<i8"), ("peak_bytes", "<i8"), ("batch_hash", "<u4"), ("weights_hash", "<u4"), ("traced", "?"),
     ("tokens", "<i8")]
)  # fmt: skip
SPAN_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("kind", "u1"), ("name", "<i4"), ("start_ms", "<f8"),
     ("end_ms", "<f8"), ("nbytes", "<i8"), ("bucket", "<i4"), ("order", "<i4"),
     ("group", "<u2"), ("dtype", "u1"), ("purpose", "u1"), ("peer", "<i4"), ("site", "<i4")]
)  # fmt: skip
EVENT_ROW = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("kind", "u1"), ("phase", "u1"), ("name", "<i4"), ("value", "<f8")]
)


class Group(NamedTuple):
    """A process group. Two with the same ranks still have their own queues, so the name counts too."""

    name: str
    ranks: tuple[int, ...]

    def shape(self, world_size: int) -> tuple[int, int]:
        """How many ranks it has, and how far apart."""
        return len(self.ranks) or world_size, abs(self.ranks[1] - self.ranks[0]) if len(self.ranks) > 1 else 1


ALL_RANKS = Group("", ())  # the default group
UNKNOWN_GROUP = "unknown"  # names one of which a trace gives only its own rank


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
    site: str = ""  # the line that called a collective of the loop's own


class Event(NamedTuple):
    kind: str
    phase: str  # a kind of span
    value: float
    name: str = ""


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
    tokens: int = 0
    events: Sequence[Event] = ()


@dataclass(frozen=True)
class Tables:
    """`steps` is sorted by step, then rank; the others likewise. They hold indices into `names` and `groups`.

    A span's `site` is one more than its index, and 0 for none.
    """

    steps: Table
    spans: Table
    names: tuple[str, ...]
    groups: tuple[Group, ...] = (ALL_RANKS,)
    events: Table = field(default_factory=lambda: np.zeros(0, EVENT_ROW))

    @classmethod
    def of(
        cls, rank_steps: Iterable[RankStep], names: dict[str, int] | None = None, groups: dict[Group, int] | None = None
    ) -> Tables:
        """`names` and `groups` give the codes of those that are already known, and gain the new ones."""
        names, groups = {} if names is None else names, groups or {ALL_RANKS: 0}
        steps, spans, events = [], [], []
        for rank, step, start, end, own, *rest, noted in sorted(rank_steps, key=lambda row: (row.step, row.rank)):
            steps.append((rank, step, start, end, *rest))
            spans += [
                (
                    rank, step, KIND[kind], names.setdefault(name, len(names)), a, b, nbytes, bucket, order,
                    groups.setdefault(group, len(groups)), _DTYPE.get(dtype, 0), _PURPOSE[purpose], peer,
                    names.setdefault(site, len(names)) + 1 if site else 0,
                )
                for kind, name, a, b, nbytes, bucket, order, group, dtype, purpose, peer, site in own
            ]  # fmt: skip
            events += [
                (rank, step, EVENT[kind], KIND[phase], names.setdefault(name, len(names)), value)
                for kind, phase, value, name in noted
            ]
        rows = np.array(steps, STEP_ROW), np.array(spans, SPAN_ROW)
        return cls(*rows, tuple(names), tuple(groups), np.array(events, EVENT_ROW))

    def each(self, change: Callable[[Table], Table]) -> Tables:
        return replace(self, steps=change(self.steps), spans=change(self.spans), events=change(self.events))

    def only(self, step: int) -> Tables:
        return self._between(step, step + 1)

    def among(self, numbers: ArrayLike) -> Tables:
        return self.each(lambda table: table[np.isin(table["step"], numbers)])

    def last_traced(self, count: int) -> Tables:
        """The traced among the last `count` steps, or a few from before. If no step was traced, all `count`."""
        traced = np.unique(self.steps["step"][self.steps["traced"]])
        if self.steps["traced"].all() or not len(traced):
            return self.last(count)
        recent = int(np.count_nonzero(traced > self.steps["step"][-1] - count))
        return self.among(traced[-max(recent, _FEWEST_TRACED) :])

    def group_ranks(self, world_size: int) -> list[tuple[int, ...]]:
        return [group.ranks or tuple(range(world_size)) for group in self.groups]

    def last(self, count: int) -> Tables:
        numbers = np.unique(self.steps["step"])
        return self._between(int(numbers[-count:][0]), int(numbers[-1]) + 1)

    def provisional(self) -> NDArray[np.bool_]:
        """For each span, whether it is of a bucket from before DDP's rebuild."""
        return np.array([name.startswith("provisional") for name in self.names], bool)[self.spans["name"]]

    def pieces(self) -> list[Tables]:
        """Runs of whole steps, with a bounded number of spans in each."""
        starts = np.unique([self.steps["step"][0], *self.spans["step"][::_SPANS_IN_PIECE]]).tolist()
        ends = [*starts[1:], int(self.steps["step"][-1]) + 1]
        return [self._between(first, end) for first, end in zip(starts, ends, strict=True)]

    def _between(self, first: int, end: int) -> Tables:
        # NumPy's own search would first copy the whole column.
        return self.each(lambda table: table[bisect_left(table["step"], first) : bisect_left(table["step"], end)])


def is_kind(spans: Table, *kinds: str) -> NDArray[np.bool_]:
    wanted = np.zeros(len(KINDS), bool)
    wanted[[KIND[kind] for kind in kinds]] = True
    return wanted[spans["kind"]]
