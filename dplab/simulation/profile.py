"""One micro-batch of a model on one rank, apart from any strategy: its compute, and the tensors that it keeps."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dplab.config.settings import Settings
from dplab.timeline.lookups import Lookups
from dplab.timeline.metadata import Parameter
from dplab.timeline.metrics import Floats

ROOT = -1  # the block of all that lies outside the blocks
_MOST_CUTS = 128


class Stretch(NamedTuple):
    """Segments in a row that belong to one block."""

    block: int
    first: int
    end: int


@dataclass(frozen=True)
class Pass:
    """Forward or backward, in segments. One ends where a block begins or ends, and where a gradient is ready."""

    blocks: Sequence[int]
    gradients: Sequence[int]  # the parameter whose gradient is ready at its end, or -1
    ms: Floats
    kept: Floats  # bytes that it leaves allocated, or frees; without that gradient
    peaks: Floats  # the most that it has allocated at once
    gradient_bytes: Floats

    def __len__(self) -> int:
        return len(self.blocks)

    @cached_property
    def elapsed_ms(self) -> list[float]:
        """Before each segment, and after the last. Likewise `levels`."""
        return _running(self.ms)

    @cached_property
    def levels(self) -> tuple[list[float], list[float]]:
        """Bytes of activations and of gradients."""
        return _running(self.kept), _running(self.gradient_bytes)

    @cached_property
    def tops(self) -> tuple[list[float], list[float]]:
        """Each segment's highest level, if gradients are freed at once and if they are kept."""
        without = np.array(self.levels[0][:-1]) + self.peaks
        return without.tolist(), (without + self.levels[1][:-1]).tolist()

    @cached_property
    def stretches(self) -> list[Stretch]:
        edges = [0, *(np.flatnonzero(np.diff(self.blocks)) + 1).tolist(), len(self)]
        return [Stretch(self.blocks[first], first, end) for first, end in pairwise(edges)]

    @cached_property
    def _cuts(self) -> list[int]:
        edges = {first for _, first, _ in self.stretches[:: len(self.stretches) // _MOST_CUTS + 1]}
        return sorted(edges.union(range(len(self)) if len(self) < _MOST_CUTS else ()))

    def cuts_within(self, first: int, end: int) -> list[int]:
        """Where blocks begin, if there are not too many."""
        return self._cuts[bisect_right(self._cuts, first) : bisect_left(self._cuts, end)]

    def scaled(self, time: float, memory: float = 1.0) -> Pass:
        peaks = (self.peaks - self.gradient_bytes).clip(0) * memory + self.gradient_bytes
        return replace(self, ms=self.ms * time, kept=self.kept * memory, peaks=self.peaks if memory == 1 else peaks)


def _running(values: Floats) -> list[float]:
    return [0.0, *np.cumsum(values).tolist()]


def gradient_bytes(parameters: Sequence[Parameter], order: Sequence[int], param_dtype: str | None) -> Floats:
    return np.array([parameters[index].padded_bytes(1, param_dtype) for index in order], np.float64)


class Update(NamedTuple):
    """The optimizer's step on the whole model. Bytes are multiples of the weights that it steps."""

    ms: float
    state: float
    temporaries: float = 0.0  # of them all, as under foreach
    temporaries_of_largest: float = 0.0  # of the largest tensor, if it takes one at a time


@dataclass(frozen=True, kw_only=True)
class Profile:
    device: str
    parameters: Sequence[Parameter]
    frozen: Sequence[Parameter]
    forward: Pass
    backward: Pass
    update: Update
    copy_ms_per_byte: float
    samples: int
    tokens: int = 0
    flops: float = 0.0  # the model's own, as MFU counts them
    recomputed_flops: float = 0.0
    ms_at_peak: float = 0.0  # that those would take at the GPU's nominal rate
    data_ms: float = 0.0
    between_ms: float = 0.0  # in a step, that no span covers
    paid_copies: int = 0  # of each gradient, that backward's times already include
    buffer_bytes: Sequence[int] = ()  # that DDP broadcasts, by dtype
    other_bytes: float = 0.0  # held all along: buffers, the batch, and what a measured peak has besides
    lookups: Sequence[Lookups] = ()
    lookups_scale: float = 1.0  # this micro-batch, over the one in which they were counted
    split: bool = False  # gradients arrive as under split_embeddings

    def under(self, settings: Settings) -> Profile:
        return self._split if settings.split_embeddings else self

    @cached_property
    def _split(self) -> Profile:
        return replace(self, split=True)

    def row_bytes(self, batches: float, untied_batches: float) -> int:
        """Of the rows that are looked up in so many micro-batches."""
        total = 0
        for own in self.lookups:
            table = self.parameters[own.parameter]
            rows, tied = table.shape[0], table.table == "tied"
            distinct = own.distinct_in((batches if tied else untied_batches) * self.lookups_scale, rows)
            total += table.nbytes // rows * (rows if own.dense and not tied else round(distinct))
        return total

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """For what schedules work out from it again and again."""
        return {}

    @cached_property
    def ready_order(self) -> list[int]:
        order = [index for index in self.backward.gradients if index >= 0]
        if not self.split:
            return order
        return [index for table in ("tied", "") for index in order if self.parameters[index].table == table]

    @cached_property
    def ready_at(self) -> list[int]:
        """For each parameter, how many segments of backward have run when its gradient is ready."""
        ends = {index: end for end, index in enumerate(self.backward.gradients, 1)}
        if self.split:  # the head is the first layer of backward
            first = min(end for index, end in ends.items() if index >= 0)
            ends |= {index: first for index, own in enumerate(self.parameters) if own.table == "tied"}
        return [ends[index] for index in range(len(self.parameters))]

    @cached_property
    def ready_ms(self) -> Floats:
        return np.array(self.backward.elapsed_ms)[self.ready_at]

    @cached_property
    def trained_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters)

    @property
    def forward_ms(self) -> float:
        return self.forward.elapsed_ms[-1]

    @property
    def backward_ms(self) -> float:
        return self.backward.elapsed_ms[-1]

    @property
    def phases_ms(self) -> Floats:
        return np.array([self.data_ms, self.forward_ms, self.backward_ms])

    def scaled(self, forward: float, backward: float, update: float) -> Profile:
        return replace(
            self,
            forward=self.forward.scaled(forward),
            backward=self.backward.scaled(backward),
            update=self.update._replace(ms=self.update.ms * update),
        )
