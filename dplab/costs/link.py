"""What a collective costs on a link between ranks."""

import math
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dplab import checks
from dplab.units import format_bytes, format_number, plural
lazy from dplab.costs.presets import as_link
lazy from dplab.io import link_file
lazy from dplab.io.nccl_tests import read_link
lazy from dplab.view.cells import mime_bundle
lazy from dplab.view.charts.link import link_chart

ALGORITHMS = ("ring", "tree", "best")
_PIPELINED_BYTES = 2**27  # fitted to all_reduce_perf on two nodes of H100s
Curve = tuple[tuple[int, float], ...]  # (bytes, ms), by size


@dataclass(frozen=True, kw_only=True)
class Contention:
    """What an all-reduce and the compute beside it cost each other."""

    launch_ms: float  # host time for each bucket
    lost_ms_per_mib: float = 0.0  # compute time lost for each MiB that a rank sends
    lost_share: float = 0.0  # and for each ms that a collective runs
    slower_ms: float = 0.0  # how much later a collective ends when it starts beside compute
    queued: Curve = ()  # by size: a collective's time behind another, over its time alone


@dataclass(frozen=True, kw_only=True, repr=False)
class Link:
    """`gbps` gigabits a second per rank, each way, and `latency_us` for each hop.

    Given to `Lab.run` it is emulated; given to `predict` it is assumed.
    """

    gbps: float
    latency_us: float = 0.0
    algorithm: str = "ring"
    name: str = ""
    source: str = ""
    # All-reduces measured on `curve_ranks` ranks. Where present, the straight line only scales them.
    curve: Curve = ()
    curve_ranks: int = 0
    # Other collectives that were measured too. Where switches do the sums, they take over half of an all-reduce.
    other_curves: tuple[tuple[str, Curve], ...] = ()
    has_reduce_scatter: bool = True  # gloo does an all-reduce in its place
    contention: Contention | None = None
    # With these, this link joins the nodes, and `within` joins the ranks of each.
    within: Link | None = None
    ranks_per_node: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "gbps", checks.amount("gbps", self.gbps, "gigabits a second"))
        latency = checks.amount("latency_us", self.latency_us, "microseconds", zero=True)
        object.__setattr__(self, "latency_us", latency)
        checks.one_of("algorithm", self.algorithm, ALGORITHMS)
        checks.whole_number("ranks_per_node", self.ranks_per_node, least=1)
        if self.curve:
            checks.whole_number("curve_ranks", self.curve_ranks, least=2)

    @classmethod
    def preset(cls, name: str) -> Link:
        return as_link(name)

    @classmethod
    def two_level(cls, *, within: Link | str, between: Link | str, ranks_per_node: int = 8) -> Link:
        """Nodes of `ranks_per_node` ranks. `between` is each rank's own share of the network."""
        inner, outer = as_link(within), as_link(between)
        name = f"{inner} in nodes of {ranks_per_node}, {outer} between"
        return replace(outer, within=inner, ranks_per_node=ranks_per_node, name=name)

    @classmethod
    def from_nccl_tests(cls, output: str | PathLike[str]) -> Link:
        """From `all_reduce_perf`'s output: the path of a file, or the pasted text."""
        return read_link(output)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Link:
        """From `save`, `dplab doctor` or nccl-tests. Any `link=` takes the path too."""
        return link_file.load(path)

    def save(self, path: str | PathLike[str]) -> None:
        link_file.save(self, path)

    @classmethod
    def from_curve(cls, curve: Curve, world_size: int, *, algorithm: str = "best", **about: Any) -> Link:
        """From all-reduces measured on `world_size` ranks, as (bytes, ms)."""
        (small, small_ms), (next_size, next_ms) = curve[0], curve[min(1, len(curve) - 1)]
        # Where the smallest size is already large, follow the curve's first piece back to zero bytes.
        slope = max(next_ms - small_ms, 0) / (next_size - small) if next_size > small else small_ms / small
        empty_ms = max(small_ms - slope * small, 0.0) if small > 2**16 else small_ms
        hops = 2 * (world_size - 1 if algorithm == "ring" else math.ceil(math.log2(world_size)))
        gbps = max(size / ms for size, ms in curve[-2:]) * bus_factor("all_reduce", world_size) * 8e-6
        latency_us = empty_ms * 1e3 / hops
        return cls(gbps=gbps, latency_us=latency_us, algorithm=algorithm, curve=curve, curve_ranks=world_size, **about)

    def all_reduce_ms(self, nbytes: float, world_size: int) -> float:
        checks.amount("nbytes", nbytes, "bytes", zero=True)
        return float(self.times_ms("all_reduce", nbytes, checks.whole_number("world_size", world_size, least=1)))

    def times_ms(self, kind: str, nbytes: ArrayLike, world_size: int, stride: int = 1) -> NDArray[np.float64]:
        """From the last rank joining until the result is there. `nbytes` is the whole tensor's size.

        A group's ranks lie `stride` apart. The simulator and the link emulator both go by this.
        """
        sizes = np.asarray(nbytes, np.float64)
        local = min(world_size, math.ceil(self.ranks_per_node / stride))
        if not self.within or (kind in ("gather", "scatter", "send", "recv") and world_size > local):
            return self._one_level_ms(kind, sizes, world_size)
        if (nodes := math.ceil(world_size / local)) == 1:
            return self.within.times_ms(kind, sizes, local)
        # A ring goes through all ranks, and each rank of a node carries its slice of it across the network. Switches
        # that sum within a node leave less to send.
        summed = kind == "broadcast" or (kind == "all_reduce" and self.within.sums_in_switches)
        ring = 0.0 if summed else bus_factor(kind, world_size)

        def levels(own: NDArray[np.float64]) -> list[NDArray[np.float64]]:
            inner, outer = (ring / bus_factor(kind, count) if ring and count > 1 else 1.0 for count in (local, nodes))
            assert self.within
            return [
                self.within.times_ms(kind, own * inner, local),
                self._one_level_ms(kind, own * outer / local, nodes),
            ]

        # The levels work on different chunks at once, so the quicker adds only its first.
        return np.maximum(*levels(sizes)) + np.minimum(*levels(np.minimum(sizes, _PIPELINED_BYTES)))

    @property
    def sums_in_switches(self) -> bool:
        """As NVLink does since the H100: an all-reduce takes clearly less than two all-gathers."""
        if not (curve := dict(self.other_curves).get("all_gather")):
            return False
        return self.all_reduce_ms(curve[-1][0], self.curve_ranks) < 1.8 * curve[-1][1]

    def _one_level_ms(self, kind: str, sizes: NDArray[np.float64], ranks: int) -> NDArray[np.float64]:
        if ranks == 1:
            return np.zeros_like(sizes)
        kind = "all_reduce" if kind == "reduce_scatter" and not self.has_reduce_scatter else kind
        ms, others = self._scaled_ms(kind, sizes, ranks), dict(self.other_curves)
        if kind in others:
            known, known_ms = np.array(others[kind]).T
            return ms * np.interp(sizes, known, known_ms / self._scaled_ms(kind, known, self.curve_ranks))
        if kind == "all_reduce" and ranks < self.curve_ranks and "all_gather" in others:
            # Fewer ranks gain nothing from the switches: at best they reach the all-gather's bandwidth.
            size, size_ms = others["all_gather"][-1]
            ring_ms = sizes * bus_factor(kind, ranks) * size_ms / (size * bus_factor("all_gather", self.curve_ranks))
            return np.maximum(ms, np.minimum(ring_ms, self._scaled_ms(kind, sizes, self.curve_ranks)))
        return ms

    def _scaled_ms(self, kind: str, sizes: NDArray[np.float64], ranks: int) -> NDArray[np.float64]:
        line = self._line_ms(kind, sizes, ranks)
        if not self.curve:
            return line
        known, known_ms = np.array(self.curve).T
        held = sizes.clip(known[0], known[-1])
        measured: NDArray[np.float64] = np.interp(held, known, known_ms)
        return measured * line / self._line_ms("all_reduce", held, self.curve_ranks)

    def _line_ms(self, kind: str, sizes: NDArray[np.float64], ranks: int) -> NDArray[np.float64]:
        passes = 2 if kind == "all_reduce" else 1
        hop_ms, wire_ms = self.latency_us / 1e3, sizes * 8 / (self.gbps * 1e6)
        if kind in ("gather", "scatter", "send", "recv"):
            return hop_ms * (sizes > 0) + bus_factor(kind, ranks) * wire_ms
        ring = passes * (ranks - 1) * hop_ms + bus_factor(kind, ranks) * wire_ms
        tree = passes * (math.ceil(math.log2(ranks)) * hop_ms + wire_ms)  # NCCL's double binary tree
        if self.algorithm == "ring" or kind in ("all_gather", "reduce_scatter"):
            return ring
        return tree if self.algorithm == "tree" else np.minimum(ring, tree)

    def extrapolation(self, smallest: float, largest: float, world_size: int) -> str | None:
        """How collectives of these sizes go beyond what was measured, if they do."""
        if self.within:
            local = min(world_size, self.ranks_per_node)
            outer = replace(self, within=None)
            return self.within.extrapolation(smallest, largest, local) or outer.extrapolation(
                smallest / local, largest / local, math.ceil(world_size / self.ranks_per_node)
            )
        if not self.curve_ranks or world_size == 1:
            return None
        if world_size != self.curve_ranks:
            return f"Extrapolated: the link was measured on {self.curve_ranks} ranks, not {world_size:,}."
        if not self.curve:
            return None
        (low, _), (high, _) = self.curve[0], self.curve[-1]
        if largest > high or (smallest < low and low > 2**16):
            return f"Extrapolated: the link was measured from {format_bytes(low)} to {format_bytes(high)} only."
        return None

    def __str__(self) -> str:
        return self.name or f"{format_number(self.gbps)} Gb/s"

    def __repr__(self) -> str:
        measured = f", measured on {plural(self.curve_ranks, 'rank')}" if self.curve else ""
        figures = f"{format_number(self.gbps)} Gb/s, {format_number(self.latency_us)} µs a hop{measured}"
        return f"Link({self.name}: {figures})" if self.name else f"Link({figures})"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return mime_bundle(link_chart(self), self)


def bus_factor(kind: str, world_size: int) -> float:
    """Bytes on the busiest rank's link for each byte of the tensor, as nccl-tests counts them."""
    if kind in ("gather", "scatter"):  # of one rank's part; the root's link carries all the others'
        return world_size - 1
    share = (world_size - 1) / world_size
    return {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share}.get(kind, float(share > 0))
