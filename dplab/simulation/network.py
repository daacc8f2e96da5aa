"""The link as a simulated step sees it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dplab.costs.link import Contention, Link, bus_factor
from dplab.timeline.metrics import Floats
from dplab.units import MIB

# For a link that was not calibrated. On a CPU, gloo's copies and sums run on the model's own cores. On a
# GPU, NCCL's kernels take about a tenth of the SMs.
ASSUMED_CONTENTION = {
    "cpu": Contention(launch_ms=0.7, lost_ms_per_mib=0.8, slower_ms=2.0),
    "cuda": Contention(launch_ms=0.03, lost_share=0.1),
}


class Ranks(NamedTuple):
    """A rank's process group: so many ranks, that lie `stride` apart."""

    size: int
    stride: int = 1

    def around(self, rank: int) -> tuple[int, ...]:
        first = rank - rank // self.stride % self.size * self.stride
        return tuple(range(first, first + self.size * self.stride, self.stride))


class Cost(NamedTuple):
    alone_ms: float
    queued_ms: float  # right behind another
    lost_ms: float  # by the compute beside it


class Network(NamedTuple):
    link: Link | None  # None: communication is free
    contention: Contention
    world_size: int
    slower: float = 1.0  # than the link's figures say

    @property
    def idle(self) -> bool:
        return self.link is None or self.world_size == 1

    @property
    def launch_ms(self) -> float:
        return 0.0 if self.idle else self.contention.launch_ms

    def times_ms(self, kind: str, nbytes: ArrayLike, ranks: Ranks | None = None) -> Floats:
        if self.link is None:
            return np.zeros_like(nbytes, np.float64)
        return self.link.times_ms(kind, nbytes, *(ranks or Ranks(self.world_size))) * self.slower

    def costs(self, kind: str, nbytes: list[int], ranks: Ranks) -> list[Cost]:
        sizes, contention = np.array(nbytes, np.float64), self.contention
        alone = self.times_ms(kind, sizes, ranks)
        # The rest of a calibration carries over to other links; how collectives queue is the link's own.
        own = self.link and self.link.contention
        queued = alone * (np.interp(sizes, *np.array(own.queued).T) if own and own.queued else 1.0)
        lost = contention.lost_ms_per_mib * sizes * bus_factor(kind, ranks.size) / MIB + contention.lost_share * alone
        return list(map(Cost, alone.tolist(), queued.tolist(), (lost * (alone > 0)).tolist(), strict=True))

    def crosses_nodes(self, ranks: Ranks) -> bool:
        return not (self.link and self.link.within) or ranks.size * ranks.stride > self.link.ranks_per_node
