"""Measuring the real all-reduce: alone, in a queue, and beside compute."""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from dplab.costs.link import Contention, Curve, bus_factor
from dplab.recording.writer import clock_name
from dplab.runtime.worker.rank_context import RankContext
from dplab.timeline.observations import Calibration
from dplab.tracing.clocks import Timestamp
from dplab.tracing.collectives.timers import Collective, GlooTimer, NcclTimer
from dplab.training.futures import Future
from dplab.units import MIB

_SMALLEST = 256
_LARGEST = {"cpu": 64 * MIB, "cuda": 256 * MIB}
_SLOWEST_MS = 80.0  # no larger size is tried after one that takes this long
_MS_FOR_EACH_SIZE = 60.0
_SMALL = 64 * 1024
_QUEUE = 6
_PAIRS = 9
_CLOCK_SAMPLES = 31


def clock_offsets_s(device: torch.device) -> list[float]:
    """How far each rank's clock is ahead of rank 0's. A small all-reduce ends on all ranks at about the same time."""
    names: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names, clock_name())
    if len(set(names)) == 1:
        return [0.0] * len(names)
    ends = torch.zeros(len(names), _CLOCK_SAMPLES, dtype=torch.float64)
    for sample in range(_CLOCK_SAMPLES):
        dist.all_reduce(one := torch.ones(1, device=device))
        one.item()
        ends[dist.get_rank(), sample] = time.perf_counter()
    dist.all_reduce(ends := ends.to(device))
    return (ends - ends[0]).median(1).values[[names.index(own) for own in names]].tolist()


class _Bench:
    """Every result is the same on all ranks, so that they take the same decisions."""

    def __init__(self, context: RankContext) -> None:
        self.context = context
        side = 4096 if context.device.type == "cuda" else 256
        # Enough matrices that the compute, like a backward pass, does not live in the cache.
        self._matrices = torch.ones(4 if context.device.type == "cuda" else 48, side, side, device=context.device)
        self._product = torch.empty(side, side, device=context.device)
        self._turn, self._offset_s = 0, clock_offsets_s(context.device)[dist.get_rank()]
        self._timer = (
            NcclTimer(context.clock, context.device) if context.backend == "nccl" else GlooTimer(context.clock)
        )

    def tensor(self, nbytes: int) -> torch.Tensor:
        return torch.zeros(nbytes // 4, device=self.context.device)

    def launch(self, tensor: torch.Tensor) -> tuple[Collective, Future]:
        collective = Collective("all_reduce", self.context.clock.mark())
        work = dist.all_reduce(tensor, async_op=True)
        self._timer.watch(collective, work)
        # Callbacks run in order, so this one is done only once the end is stamped.
        return collective, work.get_future().then(lambda done: done.value())

    def compute(self, products: int) -> None:
        for _ in range(products):
            self._turn = (self._turn + 1) % len(self._matrices)
            torch.mm(self._matrices[self._turn], self._matrices[self._turn - 1], out=self._product)

    def latest(self, marks: list[Timestamp]) -> list[float]:
        """In ms, each mark's time on the rank that reached it last. Also a barrier."""
        clock = self.context.clock
        for mark in marks:
            clock.wait(mark)
        times = torch.tensor(
            [clock.read(mark) - self._offset_s for mark in marks], dtype=torch.float64, device=self.context.device
        )
        dist.all_reduce(times, dist.ReduceOp.MAX)
        self.context.progress.pulse()
        clock.align()
        return [seconds * 1e3 for seconds in times.tolist()]

    def queue_ms(self, tensors: list[torch.Tensor]) -> float:
        """From the last rank joining the first collective until all are done."""
        if self.context.backend == "nccl":
            self.compute(2)  # so that the host is ahead of the GPU, and its launches are not timed
        launched = [self.launch(tensor) for tensor in tensors]
        for _, future in launched:
            future.wait()
        joined, *ends = self.latest([launched[0][0].ready, *(collective.end for collective, _ in launched)])
        return max(ends) - joined

    def beside_compute_ms(self, tensors: list[torch.Tensor], products: int, *, send: bool) -> float:
        """The compute's time, with a bucket before each stretch. These are not timed, which would cost compute too."""
        start, works = self.context.clock.mark(), []
        for tensor in tensors:
            if send:
                works.append(dist.all_reduce(tensor, async_op=True))
            self.compute(products)
        end = self.context.clock.mark()
        for work in filter(None, works):
            work.wait()
        began, ended = self.latest([start, end])
        return ended - began

    def bucket_beside_compute_ms(self, tensors: list[torch.Tensor], products: int) -> float:
        launched = []
        for tensor in tensors:
            launched.append(self.launch(tensor))
            self.compute(products)
        for _, future in launched:
            future.wait()
        edges = self.latest([mark for own, _ in launched for mark in (own.ready, own.end)])
        return statistics.mean(done - ready for ready, done in zip(edges[::2], edges[1::2], strict=True))


def calibrate(context: RankContext) -> Calibration:
    bench = _Bench(context)
    alone_ms: dict[int, float] = {}
    queued: dict[int, float] = {}
    nbytes = _SMALLEST
    while nbytes <= _LARGEST[context.device.type] and max(alone_ms.values(), default=0) < _SLOWEST_MS:
        alone_ms[nbytes] = _typical_ms(bench, nbytes, 1)
        in_queue_ms = (
            _typical_ms(bench, nbytes, _QUEUE) / _QUEUE if alone_ms[nbytes] < _SLOWEST_MS / 8 else alone_ms[nbytes]
        )
        # Any more than one further latency is a wait for the scheduler, which `slower_ms` already counts.
        queued[nbytes] = min(in_queue_ms, alone_ms[nbytes] + min(alone_ms.values())) / alone_ms[nbytes]
        nbytes *= 4
    return Calibration(tuple(alone_ms.items()), _contention(bench, alone_ms, tuple(queued.items())))


def _typical_ms(bench: _Bench, nbytes: int, count: int) -> float:
    """The lower quartile: on busy cores, about every other small collective waits for a scheduler's tick."""
    tensors = [bench.tensor(nbytes) for _ in range(count)]
    repeats = min(max(int(_MS_FOR_EACH_SIZE / bench.queue_ms(tensors)), 3), 25)
    return statistics.quantiles((bench.queue_ms(tensors) for _ in range(repeats)), method="inclusive")[0]


def _contention(bench: _Bench, alone_ms: dict[int, float], queued: Curve) -> Contention:
    small = min(_SMALL, max(alone_ms))
    large = max([nbytes for nbytes, ms in alone_ms.items() if ms <= 30] + [min(4 * small, max(alone_ms))])
    product_ms = min(bench.beside_compute_ms([bench.tensor(4)], 8, send=False) for _ in range(3)) / 8

    def cost_ms(nbytes: int, count: int) -> tuple[float, float]:
        """What one bucket takes from compute, and what compute takes from it."""
        tensors = [bench.tensor(nbytes) for _ in range(count)]
        products = max(1, round((1.3 * alone_ms[nbytes] + 3) / product_ms))
        lost, slower = [], []
        for _ in range(_PAIRS):
            quiet_ms, busy_ms = (bench.beside_compute_ms(tensors, products, send=send) for send in (False, True))
            lost.append((busy_ms - quiet_ms) / count)
            slower.append(bench.bucket_beside_compute_ms(tensors, products) - alone_ms[nbytes])
        return max(statistics.median(lost), 0.0), max(statistics.median(slower), 0.0)

    (small_lost, slower_ms), (large_lost, _) = cost_ms(small, 12), cost_ms(large, 3)
    sent_mib = max(large - small, 1) * bus_factor("all_reduce", dist.get_world_size()) / MIB
    per_mib = max(large_lost - small_lost, 0.0) / sent_mib
    return Contention(launch_ms=small_lost, lost_ms_per_mib=per_mib, slower_ms=slower_ms, queued=queued)
