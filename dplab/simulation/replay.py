"""One backward pass beside a queue of collectives."""

from typing import NamedTuple

import numpy as np

from dplab.costs.link import Contention, Link, bus_factor
from dplab.timeline.metrics import Floats
from dplab.units import MIB

_LEAST_SPEED = 0.1  # of compute beside a collective

# For a link that was not calibrated. On a CPU, gloo's copies and sums run on the model's own cores. On a
# GPU, NCCL's kernels take about a tenth of the SMs.
ASSUMED_CONTENTION = {
    "cpu": Contention(launch_ms=0.7, lost_ms_per_mib=0.8, slower_ms=2.0),
    "cuda": Contention(launch_ms=0.03, lost_share=0.1),
}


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

    def times_ms(self, kind: str, nbytes: Floats | float) -> Floats:
        if self.link is None:
            return np.zeros_like(nbytes, np.float64)
        return self.link.times_ms(kind, nbytes, self.world_size) * self.slower


class Replay(NamedTuple):
    """For each bucket, in ms since backward began."""

    ready: Floats
    end: Floats

    @property
    def tail_ms(self) -> float:
        return float(self.end[-1] - self.ready[-1])


def replay(work_ms: Floats, nbytes: Floats, network: Network, kind: str = "all_reduce") -> Replay:
    """`work_ms` is when each bucket would be full if nothing else used the device.

    Collectives run one at a time, in order. While one runs, compute goes on at a reduced speed.
    """
    if network.idle:
        return Replay(work_ms, work_ms)
    contention = network.contention
    alone = network.times_ms(kind, nbytes)
    # The rest of a calibration carries over to other links; how collectives queue is the link's own.
    own = network.link and network.link.contention
    queued = alone * (np.interp(nbytes, *np.array(own.queued).T) if own and own.queued else 1.0)
    sent_mib = nbytes * bus_factor(kind, network.world_size) / MIB
    lost = contention.lost_ms_per_mib * sent_mib + contention.lost_share * alone
    stretches = (np.diff(work_ms, prepend=0.0) + np.sign(np.arange(len(work_ms))) * network.launch_ms).tolist()

    if len(alone) > 1:  # else it never runs beside compute
        alone = alone + contention.slower_ms
    ready: list[float] = []
    end: list[float] = []
    speeds: list[float] = []
    now, running = 0.0, 0
    for remaining, alone_ms, queued_ms, lost_ms in zip(
        stretches, alone.tolist(), queued.tolist(), lost.tolist(), strict=True
    ):
        while running < len(end) and (possible := (end[running] - now) * speeds[running]) <= remaining:
            now, remaining, running = end[running], remaining - possible, running + 1
        now += remaining / speeds[running] if running < len(end) else remaining
        ready.append(now)
        free = end[-1] if end else -np.inf
        end.append(max(now + alone_ms, free + queued_ms))
        speeds.append(max(1 - lost_ms / max(end[-1] - max(now, free), 1e-9), _LEAST_SPEED))
    return Replay(np.array(ready), np.array(end))


def copied_out_ms(replayed: Replay, nbytes: Floats, ms_per_byte: float) -> float:
    """When backward returns. DDP waits for each bucket in turn, and copies it out before the next."""
    still_to_copy = np.cumsum(nbytes[::-1])[::-1] * ms_per_byte
    return float(np.max(np.maximum(replayed.end, replayed.ready[-1]) + still_to_copy))
