"""Measuring a rank's device, and its bandwidth to another rank. All ranks call these together."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from dplab.runtime.worker.rank_context import RankContext
from dplab.units import MIB

_WINDOW_S, _WINDOWS = 0.15, 3
_SIDE = {"cpu": 512, "cuda": 8192}
_COPIED_BYTES = {"cpu": 64 * MIB, "cuda": 512 * MIB}
_LARGEST_MESSAGE = {"cpu": 16 * MIB, "cuda": 256 * MIB}
_ALL_PAIRS_S, _PAIR_S = 8.0, 0.5


class Speeds(NamedTuple):
    tflops: float  # on a GPU in fp16
    fp32_tflops: float
    memory_gbs: float  # read and written


def from_all[Value](own: Value) -> list[Value]:
    dist.all_gather_object(values := [own] * dist.get_world_size(), own)
    return values


def _meet(context: RankContext) -> None:
    dist.barrier()
    context.progress.pulse()


def seconds(work: Callable[[], object], device: torch.device, count: int = 1) -> float:
    """For each of `count` calls."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        work()
    wait()
    return (time.perf_counter() - start) / count


def _per_second(work: Callable[[], object], device: torch.device) -> float:
    """Over a window that is long enough to include the turns of any other process on the device."""
    work()
    return 1 / seconds(work, device, math.ceil(_WINDOW_S / seconds(work, device, 2)))


def _own_speeds(device: torch.device) -> Speeds:
    def tflops(dtype: torch.dtype) -> float:
        matrix = torch.randn(side := _SIDE[device.type], side, dtype=dtype, device=device)  # zeros draw less power
        product = torch.empty_like(matrix)
        return 2 * side**3 * _per_second(lambda: torch.mm(matrix, matrix, out=product), device) / 1e12

    source, target = torch.ones(2, _COPIED_BYTES[device.type] // 4, device=device)
    memory_gbs, whole = (
        2 * source.nbytes * _per_second(lambda: target.copy_(source), device) / 1e9,
        tflops(torch.float32),
    )
    return Speeds(tflops(torch.float16) if device.type == "cuda" else whole, whole, memory_gbs)


def device_speeds(context: RankContext, turn: int, turns: int) -> Speeds:
    """The best of a few windows, which lie apart. Ranks that share a device take turns."""
    found = []
    for number in range(_WINDOWS * turns):
        if number % turns == turn:
            found.append(_own_speeds(context.device))
        _meet(context)
    return Speeds(*map(max, zip(*found, strict=True)))


def pair_gbps(context: RankContext, turns: Sequence[Sequence[tuple[int, int]]]) -> dict[tuple[int, int], float]:
    """Each way, while both send."""
    rank, found = dist.get_rank(), {}
    device = context.device if context.backend == "nccl" else torch.device("cpu")  # gloo sends host memory only
    for pairs in turns:
        for pair in (own for own in pairs if rank in own):
            found[pair] = _gbps(device, sum(pair) - rank, min(_PAIR_S, _ALL_PAIRS_S / len(turns)))
        _meet(context)
    return {pair: gbps for own in from_all(found) for pair, gbps in own.items()}


def _gbps(device: torch.device, peer: int, budget_s: float) -> float:
    def exchange(both: torch.Tensor) -> None:
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, both[0], peer), dist.P2POp(dist.irecv, both[1], peer)]
        ):
            work.wait()

    def agreed_seconds(both: torch.Tensor) -> float:
        """The longer of the two ranks' times, so that they take the same decisions."""
        exchange(times := torch.full((2, 1), seconds(lambda: exchange(both), device), device=device))
        return float(times.max())

    exchange(torch.zeros(2, 1, device=device))  # NCCL connects them on first use
    nbytes = MIB
    while (
        took := agreed_seconds(both := torch.zeros(2, nbytes // 4, device=device))
    ) < budget_s / 16 and nbytes < _LARGEST_MESSAGE[device.type]:
        nbytes *= 4
    repeats = min(max(round(budget_s / took), 2), 10)
    return nbytes * 8e-9 / min(agreed_seconds(both) for _ in range(repeats))
