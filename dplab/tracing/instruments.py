"""What a rank measures with."""

import torch
import torch.distributed as dist

from dplab.timeline.metadata import Hardware
from dplab.tracing.clocks import CudaClock, HostClock
from dplab.tracing.peak_memory import PeakMemory


class Instruments:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.clock = CudaClock(device) if device.type == "cuda" else HostClock()
        self.memory = PeakMemory(device)


def hardware_of_this_job(device: torch.device, backend: str) -> Hardware:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return Hardware(dist.get_world_size(), device.type, backend, name, str(torch.__version__))
