"""The process group through which a strategy's collectives pass, to be timed.

Why not a communication hook: with any hook DDP stops folding 1/N into its copy, which costs another
pass over the gradients, and a hook sees neither the buffer broadcasts nor the unused-parameter map.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dplab.worker.lanes import Future
from dplab.worker.probe import Probe


class TimedWork(dist.Work):
    def __init__(self, future: Future, probe: Probe) -> None:
        super().__init__()
        self._future = future
        self._probe = probe

    def get_future(self) -> Future:
        return self._future

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._probe.block_on(self._future)
        return True


class TimedGroup(dist.ProcessGroup):
    """Hands each collective to the real group, unchanged. torch's C++ calls these methods by name."""

    def __init__(self, real: dist.ProcessGroup, probe: Probe) -> None:
        super().__init__(real.rank(), real.size())  # type: ignore[call-arg]
        self._real = real
        self._probe = probe

    def getBackendName(self) -> str:
        # Under the real backend's name, DDP's logger would look for that backend inside this group.
        return "dplab"

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Any:  # type: ignore[override]
        return self._timed("all_reduce", tensors, lambda: self._real.allreduce(tensors, options))

    def broadcast(self, tensors: list[torch.Tensor], options: Any) -> Any:  # type: ignore[override]
        return self._timed("broadcast", tensors, lambda: self._real.broadcast(tensors, options))

    def allgather(self, outputs: Any, tensors: list[torch.Tensor], options: Any) -> Any:  # type: ignore[override]
        return self._real.allgather(outputs, tensors, options)  # only while DDP is constructed

    def _timed(self, kind: str, tensors: list[torch.Tensor], launch: Callable[[], Any]) -> Any:
        if not self._probe.in_step:
            return launch()
        return TimedWork(self._probe.collective(kind, tensors, launch), self._probe)
