"""A rank's peak memory: torch's allocator on a GPU, the process's resident set on a CPU."""

import re
from pathlib import Path

import torch

_EVERY_STEP_UNTIL = 2
_THEN_EVERY = 8
_HIGH_WATER_MARK = re.compile(rb"VmHWM:\s*(\d+) kB")


class PeakMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peak = 0
        self._status = Path("/proc/self/status").open("rb", buffering=0)  # noqa: SIM115  kept open

    def reset(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def after(self, step: int) -> int:
        """Looking takes about 0.1 ms, and the peak seldom moves after the first steps."""
        if step < _EVERY_STEP_UNTIL or step % _THEN_EVERY == 0:
            self._peak = self._read()
        return self._peak

    def _read(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        self._status.seek(0)
        found = _HIGH_WATER_MARK.search(self._status.read(4096))
        return int(found[1]) * 1024 if found else 0
