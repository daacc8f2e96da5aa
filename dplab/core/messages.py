"""What the kernel and a rank say to each other over their private pipe.

A rank answers each command with one Done or Failed, and may send any of the other replies before that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dplab.core.facts import Facts, Hardware, Parameter
from dplab.core.memory import Memory
from dplab.core.schedule import Epochs
from dplab.core.settings import Settings

# Replies come on two pipes, which may overtake each other. Each ends in its number, so that their order is kept.
SERIAL_BYTES = 8


class Survey(NamedTuple):
    """Answered with a Machine."""


class Machine(NamedTuple):
    gpus: int
    torch_version: str
    takes_cap_lists: bool


class Join(NamedTuple):
    """Answered with the device's name."""

    rank: int
    world_size: int
    gpu: int | None
    backend: str
    threads: int
    shared_gpu: bool


class Parcel(NamedTuple):
    """The user's code and objects, and what is needed to import the modules that they refer to."""

    pickled: bytes
    sys_path: list[str]
    cwd: str


class Build(NamedTuple):
    """Start from fresh weights. Answered with a Model."""

    workload: Parcel | str
    settings: Settings


class Model(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    # Every parameter and buffer, described, for comparing the ranks.
    signature: dict[str, str]
    notes: tuple[str, ...]
    frozen_bytes: int
    dataset: tuple[int, int] | None = None  # its size, and the batch's

    def facts(self, hardware: Hardware, settings: Settings, **more: Any) -> Facts:
        own: dict[str, Any] = {
            "workload": self.name,
            "parameters": self.parameters,
            "frozen_bytes": self.frozen_bytes,
            "notes": self.notes,
        }
        return Facts(hardware=hardware, settings=settings, **own | more)


class Train(NamedTuple):
    """Go on training the model that was built, for `settings.steps` or until asked to stop."""

    settings: Settings
    # The order in which an earlier Train saw the gradients arrive. With it, the first step is a steady one.
    ready_order: tuple[int, ...] = ()
    eager: bool = False  # someone is watching: wake the kernel for each step
    first_step: int = 0  # the number of the first step after the warm-up
    epochs: Epochs | None = None  # if given, it evaluates after each epoch and takes the gradients' norms


class Calibrate(NamedTuple):
    """Answered with a Curve and a Contention."""


class Weights(NamedTuple):
    """Answered by `rank` with its saved state dict."""

    rank: int


class Call(NamedTuple):
    """Run the user's function; answered with its pickled result."""

    function: Parcel


class Buckets(NamedTuple):
    members: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, buckets: Sequence[Sequence[object]], parameters: Sequence[object]) -> "Buckets":
        index = {id(parameter): position for position, parameter in enumerate(parameters)}
        return cls(tuple(tuple(index[id(parameter)] for parameter in bucket) for bucket in buckets))


class Scores(NamedTuple):
    steps_done: int
    values: dict[str, float]


class Order(NamedTuple):
    epoch: int
    samples: list[int]


class Held(NamedTuple):
    memory: Memory
    moments: int


class Done(NamedTuple):
    result: Any


class Failed(NamedTuple):
    summary: str
    traceback: str  # empty for a refusal
