"""A rank's place in the lab: its device, its process group and its instruments."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from dplab.core.board import Board
from dplab.core.messages import Join
from dplab.worker.clocks import CudaClock, HostClock
from dplab.worker.lanes import GlooLane, Lane, NcclLane
from dplab.worker.peak_memory import PeakMemory

# The kernel watches for hangs, and can say who is behind. torch's own deadline must never come first.
_NEVER = timedelta(days=14)


class Seat:
    def __init__(self, join: Join, board: Board) -> None:
        self.rank = join.rank
        self.world_size = join.world_size
        self.board = board
        self.row = board.row(join.rank)
        self.device = torch.device("cpu") if join.gpu is None else torch.device("cuda", join.gpu)
        if join.gpu is not None:
            torch.cuda.set_device(self.device)
        self.clock = HostClock() if join.gpu is None else CudaClock()
        self.lane: Lane = NcclLane(self.clock, self.device) if join.backend == "nccl" else GlooLane()
        self.memory = PeakMemory(self.device)


def take_seat(join: Join, board: Board, store_fd: int) -> Seat:
    os.environ.update(RANK=str(join.rank), LOCAL_RANK=str(join.gpu or 0), WORLD_SIZE=str(join.world_size))
    if join.backend == "nccl" and join.shared_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"dplab-{join.rank}", NCCL_IB_DISABLE="1")
    torch.set_num_threads(join.threads)
    seat = Seat(join, board)
    # A TCPStore would listen on every interface. This file has no name, so nothing is left of it.
    store = dist.FileStore(f"/proc/self/fd/{store_fd}", join.world_size)
    device_id = seat.device if join.backend == "nccl" else None
    dist.init_process_group(
        join.backend, store=store, rank=join.rank, world_size=join.world_size, timeout=_NEVER, device_id=device_id
    )
    # NCCL connects ranks on first use; its errors belong to start-up.
    dist.all_reduce(torch.zeros(1, device=seat.device))
    return seat
