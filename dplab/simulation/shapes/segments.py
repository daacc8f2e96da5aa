"""Cutting what a Counter counts into the segments of a pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dplab.simulation.profile import ROOT, Pass
from dplab.simulation.shapes.counter import Counter

_HOST_MS = 0.03  # to launch a kernel from Python; a pass of short kernels takes that long
_SUMMED = ("ms", "live", "kernels", "flops", "recomputed_flops", "ms_at_peak")


class Segment(NamedTuple):
    block: int
    gradient: int
    gradient_bytes: int
    peak: float
    # What it adds to the Counter's sums.
    ms: float
    kept: float
    kernels: int
    flops: float
    recomputed_flops: float
    ms_at_peak: float


class Segments:
    def __init__(self, counter: Counter) -> None:
        self._counter, self._block = counter, ROOT
        self._done: list[Segment] = []
        self._begin()

    def _begin(self) -> None:
        self._before = [getattr(self._counter, name) for name in _SUMMED]
        self._live = self._counter.peak = self._counter.live

    def cut(self, gradient: int = -1, nbytes: int = 0) -> None:
        counter = self._counter
        added = (getattr(counter, name) - before for name, before in zip(_SUMMED, self._before, strict=True))
        self._done.append(Segment(self._block, gradient, nbytes, max(counter.peak, counter.live) - self._live, *added))
        self._begin()

    def enter(self, block: int) -> None:
        if block != self._block:
            self.cut()
            self._block = block

    def finish(self) -> list[Segment]:
        self.cut()
        return self._done


def as_pass(segments: Sequence[Segment]) -> Pass:
    blocks, gradients, *numbers = zip(*segments, strict=True)
    gradient_bytes, peaks, ms, kept, kernels, *_ = np.array(numbers, np.float64)
    own = Pass(blocks, gradients, ms, kept, peaks, gradient_bytes)
    return own.scaled(max(kernels.sum() * _HOST_MS / max(ms.sum(), 1e-9), 1.0))
