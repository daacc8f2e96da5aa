"""What a rank measures with."""

import torch
import torch.distributed as dist

from dplab.timeline.metadata import Hardware
from dplab.tracing.clocks import CudaClock, HostClock
from dplab.tracing.peak_memory import PeakMemory
from dplab.tracing.timers import GlooLane, Lane, NcclLane


class Instruments:
    def __init__(self, device: torch.device, backend: str) -> None:
        self.device = device
        self.clock = CudaClock(device) if device.type == "cuda" else HostClock()
        self.lane: Lane = NcclLane(self.clock, device) if backend == "nccl" else GlooLane()
        self.memory = PeakMemory(device)


def hardware_of_this_job(device: torch.device) -> Hardware:
    on_gpu = device.type == "cuda"
    backend = "nccl" if on_gpu and dist.get_backend() != "gloo" else "gloo"
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    return Hardware(dist.get_world_size(), device.type, backend, name, str(torch.__version__))
