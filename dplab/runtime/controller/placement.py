"""Which rank runs where, and over which backend."""

import os
import sys
from dataclasses import dataclass

import psutil

from dplab import checks
from dplab.runtime.protocol import Join
from dplab.runtime.shared_state import MAX_RANKS
from dplab.units import format_bytes, plural

_IDLE_RANK_BYTES = 250 * 2**20
FEWEST_BY_DEFAULT = 2


def cores() -> int:
    return len(os.sched_getaffinity(0))


def threads_each(world_size: int) -> int:
    return max(1, cores() // world_size)


@dataclass(frozen=True)
class Placement:
    """What the user asked for; None is settled once a worker has counted the GPUs."""

    world_size: int | None
    device: str | None
    backend: str | None

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("A Lab needs Linux. Saved runs, traces and predictions work without one.")
        if self.world_size is not None:
            ranks = checks.whole_number("world_size", self.world_size, least=1, most=MAX_RANKS)
            object.__setattr__(self, "world_size", ranks)
            if ranks * _IDLE_RANK_BYTES > (free := psutil.virtual_memory().available):
                raise ValueError(
                    f"world_size={ranks} needs {format_bytes(ranks * _IDLE_RANK_BYTES)} before any model is built, "
                    f"and {format_bytes(free)} are free; use at most {free // _IDLE_RANK_BYTES} ranks."
                )
        if self.device is not None:
            if str(self.device).startswith("cuda:"):
                raise ValueError(
                    f"device={self.device!r} names one GPU; pass 'cuda' and choose GPUs with CUDA_VISIBLE_DEVICES."
                )
            object.__setattr__(self, "device", checks.one_of("device", str(self.device), ("cpu", "cuda")))
        if self.backend is not None:
            checks.one_of("backend", self.backend, ("gloo", "nccl"))

    def joins(self, gpus: int) -> list[Join]:
        if self.device == "cuda" and not gpus:
            raise ValueError("device='cuda', but torch sees no GPU; pass device='cpu', or install torch's CUDA build.")
        gpus = 0 if self.device == "cpu" else gpus
        if self.backend == "nccl" and not gpus:
            raise ValueError("backend='nccl' needs a GPU; leave backend out to use gloo.")
        ranks = self.world_size or max(gpus, FEWEST_BY_DEFAULT)
        shared = 0 < gpus < ranks
        backend = self.backend or ("nccl" if gpus and not shared else "gloo")
        return [
            Join(rank, ranks, rank % gpus if gpus else None, backend, threads_each(ranks), shared)
            for rank in range(ranks)
        ]


def caveats(context: Join) -> list[str]:
    """Why times taken in this placement are not those of one device for each rank."""
    notes = []
    if context.shared_gpu:
        notes.append("Ranks share a GPU and take turns on it, so compute is slower than with a GPU each.")
    if context.world_size > cores():
        notes.append(
            f"{context.world_size} ranks outnumber the {plural(cores(), 'core')}, so times include waiting for a core."
        )
    return notes
