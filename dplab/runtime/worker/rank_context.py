"""A rank's device, process group and instruments."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from dplab.errors import BAD_CONNECTION, Refusal
from dplab.runtime.protocol import Join
from dplab.runtime.shared_state import SharedState
from dplab.tracing.instruments import Instruments

# The controller watches for hangs, and can say who is behind. torch's own deadline must never come first.
_NEVER = timedelta(days=14)


class RankContext(Instruments):
    """`rank` and `world_size` count the ranks that share `shared`."""

    def __init__(self, device: torch.device, backend: str, shared: SharedState, rank: int, world_size: int) -> None:
        super().__init__(device)
        self.backend = backend
        self.rank = rank
        self.world_size = world_size
        self.shared = shared
        self.progress = shared.progress(rank)


def join_process_group(join: Join, shared: SharedState, store_fd: int) -> RankContext:
    os.environ.update(RANK=str(join.rank), LOCAL_RANK=str(join.gpu or 0), WORLD_SIZE=str(join.world_size))
    if join.backend == "nccl" and join.shared_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"dplab-{join.rank}", NCCL_IB_DISABLE="1")
    torch.set_num_threads(join.threads)
    device = torch.device("cpu")
    if join.gpu is not None:
        torch.cuda.set_device(device := torch.device("cuda", join.gpu))
    context = RankContext(device, join.backend, shared, join.rank, join.world_size)
    context.progress.enter("connecting")
    # A TCPStore would listen on every interface. This file has no name, so nothing is left of it.
    store = dist.FileStore(f"/proc/self/fd/{store_fd}", join.world_size)
    device_id = device if join.backend == "nccl" else None
    dist.init_process_group(
        join.backend, store=store, rank=join.rank, world_size=join.world_size, timeout=_NEVER, device_id=device_id
    )
    # NCCL connects ranks on first use; its errors belong to start-up.
    # It takes other paths for large tensors, and only reading the result shows a hang.
    context.progress.pulse()
    for elements in (1, 2**20):
        dist.all_reduce(ones := torch.ones(elements, device=device))
        if (total := ones.min().item()) != join.world_size:
            raise Refusal(f"An all-reduce of ones over {join.world_size} ranks gave {total}. {BAD_CONNECTION}")
    context.progress.enter("idle")
    return context
