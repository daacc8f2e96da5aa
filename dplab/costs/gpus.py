"""What a GPU holds, and how fast it is. docs/planning.md gives each figure's source."""

import re
from dataclasses import dataclass, fields
from typing import Any

from dplab import checks
from dplab.units import GIB

SPREAD = 0.0175  # standard deviation among GPUs of one kind, which makes 5% between the fastest and slowest of 8
_MEMORY_SHARE = 0.85  # of the nominal bandwidth, that kernels reach
_ALLOCATOR_SHARE = 0.1  # on top of the tensors, in blocks that are split or cached
_CONTEXT_BYTES = 2 * GIB  # CUDA's context, cuBLAS's workspaces and NCCL's buffers


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Figures from a data sheet, without sparsity. `tflops` is for bf16 and fp16, and `memory_gb` is in GiB."""

    memory_gb: float
    tflops: float
    bandwidth_gbs: float
    fp32_tflops: float | None = None  # by default a sixteenth
    tf32_tflops: float | None = None  # by default a half
    matmul_share: float = 0.8  # of the peak, that the best matrix product reaches
    attention_share: float = 0.5  # likewise, FlashAttention-2
    sustained_share: float = 0.8  # of those two, that tensor cores keep up through a whole step; fitted
    half: str = "bf16"  # the 16-bit type that it is fast in
    name: str = "a GPU"

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is not str and (
                (value := getattr(self, field.name)) is not None or field.default is not None
            ):
                object.__setattr__(self, field.name, checks.amount(field.name, value, "the data sheet's units"))

    def peak_flops(self, precision: str) -> float:
        slower = {"fp32": self.fp32_tflops or self.tflops / 16, "tf32": self.tf32_tflops or self.tflops / 2}
        return slower.get(precision, self.tflops) * 1e12

    @property
    def ms_per_byte(self) -> float:
        return 1e-6 / (self.bandwidth_gbs * _MEMORY_SHARE)

    @property
    def copy_ms_per_byte(self) -> float:
        """A copy reads and writes."""
        return 2 * self.ms_per_byte

    @property
    def nbytes(self) -> int:
        return int(self.memory_gb * GIB)


def needed_bytes(peak_bytes: float) -> float:
    """Of a GPU's memory, for tensors that peak at that."""
    return peak_bytes * (1 + _ALLOCATOR_SHARE) + _CONTEXT_BYTES


def _ampere(name: str, memory_gb: float, bandwidth_gbs: float) -> Gpu:
    rates: dict[str, Any] = {"tflops": 312, "fp32_tflops": 19.5, "matmul_share": 0.869, "attention_share": 0.6}
    return Gpu(name=name, memory_gb=memory_gb, bandwidth_gbs=bandwidth_gbs, **rates)


def _hopper(name: str, memory_gb: float, bandwidth_gbs: float, tflops: float = 989, fp32: float = 67) -> Gpu:
    rates: dict[str, Any] = {"tflops": tflops, "fp32_tflops": fp32, "matmul_share": 0.803, "attention_share": 0.33}
    return Gpu(name=name, memory_gb=memory_gb, bandwidth_gbs=bandwidth_gbs, **rates)


def _volta(name: str, memory_gb: float) -> Gpu:
    rates: dict[str, Any] = {"tflops": 125, "fp32_tflops": 15.7, "tf32_tflops": 15.7, "attention_share": 0.3}
    return Gpu(name=name, memory_gb=memory_gb, bandwidth_gbs=900, half="fp16", **rates)


GPUS = {
    "v100-16gb": _volta("V100 16 GB", 16),
    "v100-32gb": _volta("V100 32 GB", 32),
    "a100-40gb": _ampere("A100 40 GB", 40, 1555),
    "a100-80gb": _ampere("A100 80 GB", 80, 2039),
    "h100-80gb": _hopper("H100 80 GB", 79.6, 3350),
    "h100-pcie": _hopper("H100 PCIe", 79.6, 2000, 756, 51),
    "h200": _hopper("H200", 140.4, 4800),
}
# Only their ratios count: for sharing out a step whose length is known.
SOME_DEVICE = {
    "cuda": GPUS["a100-80gb"],
    "cpu": Gpu(memory_gb=1, tflops=0.1, fp32_tflops=0.1, tf32_tflops=0.1, bandwidth_gbs=15),
}


def as_gpu(gpu: object) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    if not isinstance(gpu, str):
        raise TypeError(f"gpu={gpu!r} is not a GPU; pass dplab.Gpu(...) or one of: {', '.join(GPUS)}.")
    return GPUS[checks.one_of("gpu", gpu.lower(), GPUS)]


def gpu_called(device_name: str) -> Gpu | None:
    """By the name that CUDA gives it; of its generation, the most alike."""
    words = set(re.findall(r"[a-z0-9]+", device_name.lower().replace("nvl", "pcie")))
    alike = [name for name in GPUS if name.partition("-")[0] in words]
    return GPUS[max(alike, key=lambda name: (name.partition("-")[2] in words, name))] if alike else None
