"""What a rank finds out about its model, from which a run's metadata is built."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dplab.config.settings import Settings
from dplab.costs.link import Contention, Curve, Link
from dplab.timeline.memory import Memory
from dplab.timeline.metadata import Hardware, Parameter, RunMetadata


class ModelDescription(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    # Every parameter and buffer, described, for comparing the ranks.
    signature: dict[str, str]
    notes: tuple[str, ...]
    frozen: tuple[Parameter, ...]
    dataset: tuple[int, int] | None = None  # its size, and the batch's

    def facts(self, hardware: Hardware, settings: Settings, **more: Any) -> RunMetadata:
        own: dict[str, Any] = {
            "workload": self.name,
            "parameters": self.parameters,
            "frozen": self.frozen,
            "frozen_bytes": sum(own.nbytes for own in self.frozen),
            "notes": self.notes,
        }
        return RunMetadata(hardware=hardware, settings=settings, **own | more)


class BucketLayout(NamedTuple):
    members: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, buckets: Sequence[Sequence[object]], parameters: Sequence[object]) -> BucketLayout:
        index = {id(parameter): position for position, parameter in enumerate(parameters)}
        return cls(tuple(tuple(index[id(parameter)] for parameter in bucket) for bucket in buckets))


class HeldMemory(NamedTuple):
    memory: Memory
    moments: int


class UntracedSteps(NamedTuple):
    step_ms: list[float]


class BlindSpots(NamedTuple):
    reasons: tuple[str, ...]


class Structure(NamedTuple):
    """What code for a model needs to know of it."""

    blocks: str  # an expression that lists them
    has_cache: bool  # of keys and values, as Hugging Face's models do


class Inspection(NamedTuple):
    """What the tuner asks a rank."""

    optimizer: str
    can_fuse: bool
    can_resize_batches: bool
    half: str  # the 16-bit type that the device is fast in
    buffers: int | None  # their checksum, if there are any
    weights: NDArray[np.float64]  # a sample of each tensor
    structure: Structure


class Calibration(NamedTuple):
    curve: Curve
    contention: Contention

    def link(self, hardware: Hardware) -> Link:
        return Link.from_curve(
            self.curve,
            hardware.world_size,
            algorithm="ring" if hardware.backend == "gloo" else "best",
            contention=self.contention,
            has_reduce_scatter=hardware.backend != "gloo",
            name=f"the calibrated {hardware.backend} link",
            source=f"measured: {hardware.describe()}",
        )
