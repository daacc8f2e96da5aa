"""A rank's place: its device, its process group and its instruments."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from dplab.core.board import Board
from dplab.core.facts import Hardware
from dplab.core.messages import Join
from dplab.worker.clocks import CudaClock, HostClock
from dplab.worker.lanes import GlooLane, Lane, NcclLane
from dplab.worker.peak_memory import PeakMemory

# The kernel watches for hangs, and can say who is behind. torch's own deadline must never come first.
_NEVER = timedelta(days=14)


class Instruments:
    def __init__(self, device: torch.device, backend: str) -> None:
        self.device = device
        self.clock = CudaClock(device) if device.type == "cuda" else HostClock()
        self.lane: Lane = NcclLane(self.clock, device) if backend == "nccl" else GlooLane()
        self.memory = PeakMemory(device)


class Seat(Instruments):
    """`rank` and `world_size` count the ranks that share the board."""

    def __init__(self, device: torch.device, backend: str, board: Board, rank: int, world_size: int) -> None:
        super().__init__(device, backend)
        self.rank = rank
        self.world_size = world_size
        self.board = board
        self.row = board.row(rank)


def hardware_of_this_job(device: torch.device) -> Hardware:
    on_gpu = device.type == "cuda"
    backend = "nccl" if on_gpu and dist.get_backend() != "gloo" else "gloo"
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    return Hardware(dist.get_world_size(), device.type, backend, name, str(torch.__version__))


def take_seat(join: Join, board: Board, store_fd: int) -> Seat:
    os.environ.update(RANK=str(join.rank), LOCAL_RANK=str(join.gpu or 0), WORLD_SIZE=str(join.world_size))
    if join.backend == "nccl" and join.shared_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"dplab-{join.rank}", NCCL_IB_DISABLE="1")
    torch.set_num_threads(join.threads)
    device = torch.device("cpu")
    if join.gpu is not None:
        torch.cuda.set_device(device := torch.device("cuda", join.gpu))
    seat = Seat(device, join.backend, board, join.rank, join.world_size)
    # A TCPStore would listen on every interface. This file has no name, so nothing is left of it.
    store = dist.FileStore(f"/proc/self/fd/{store_fd}", join.world_size)
    device_id = device if join.backend == "nccl" else None
    dist.init_process_group(
        join.backend, store=store, rank=join.rank, world_size=join.world_size, timeout=_NEVER, device_id=device_id
    )
    # NCCL connects ranks on first use; its errors belong to start-up.
    dist.all_reduce(torch.zeros(1, device=device))
    return seat
