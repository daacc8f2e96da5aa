"""What the controller and a rank say to each other over their private pipe.

A rank answers each command with one Done or Failed, and may send any of the other replies before that.
"""

from typing import Any, NamedTuple

from dplab.config.schedule import Epochs
from dplab.config.settings import Settings

# Replies come on two pipes, which may overtake each other. Each ends in its number, so that their order is kept.
SERIAL_BYTES = 8


class Survey(NamedTuple):
    """Answered with a Machine."""


class Machine(NamedTuple):
    gpus: int
    torch_version: str


class Join(NamedTuple):
    """Answered with the device's name."""

    rank: int
    world_size: int
    gpu: int | None
    backend: str
    threads: int
    shared_gpu: bool


class PickledObject(NamedTuple):
    """The user's code and objects, and what is needed to import the modules that they refer to."""

    pickled: bytes
    sys_path: list[str]
    cwd: str


class Build(NamedTuple):
    """Start from fresh weights. Answered with a Model."""

    workload: PickledObject | str
    settings: Settings


class Train(NamedTuple):
    """Go on training the model that was built, for `settings.steps` or until asked to stop."""

    settings: Settings
    # The order in which an earlier Train saw the gradients arrive. With it, the first step is a steady one.
    ready_order: tuple[int, ...] = ()
    eager: bool = False  # someone is watching: wake the controller for each step
    # How many steps to time afterwards with the tracer off. None: as many, if tracing may have lengthened them.
    untraced_steps: int | None = None
    first_step: int = 0  # the number of the first step after the warm-up
    epochs: Epochs | None = None  # if given, it evaluates after each epoch and takes the gradients' norms


class Calibrate(NamedTuple):
    """Answered with a Calibration."""


class Weights(NamedTuple):
    """Answered by `rank` with its saved state dict."""

    rank: int


class Inspect(NamedTuple):
    """Answered with an Inspection."""


class Call(NamedTuple):
    """Run the user's function; answered with its pickled result."""

    function: PickledObject
    with_context: bool = False  # it takes the RankContext, and not the rank and device


class Scores(NamedTuple):
    steps_done: int
    values: dict[str, float]


class Order(NamedTuple):
    epoch: int
    samples: list[int]


class Done(NamedTuple):
    result: Any


class Failed(NamedTuple):
    summary: str
    traceback: str  # empty for a refusal
