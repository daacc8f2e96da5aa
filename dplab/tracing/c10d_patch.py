"""Catching collectives on their way to the backend, to be timed.

Python code, whoever's it is, reaches a backend through the methods of ProcessGroup, so those are tapped.
DDP's reducer is C++ and calls its group directly, so it is given a group of ours.

Why not a communication hook: with any hook DDP stops folding 1/N into its copy, which costs another
pass over the gradients, and a hook sees neither the buffer broadcasts nor the unused-parameter map.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.tracing.timers import NcclLane
from dplab.tracing.torch_private import OLDER_GROUP_METHODS, inside_autograd, nbytes_of
from dplab.tracing.tracer import StepTracer

# For each method: its kind, and from its arguments the tensors that it fills and the collective's size.
_Shape = Callable[..., tuple[list[Tensor], int]]
_METHODS: dict[str, tuple[str, _Shape]] = {
    "allreduce": ("all_reduce", lambda tensors, *_: (tensors, nbytes_of(tensors[0]))),
    "broadcast": ("broadcast", lambda tensors, *_: (tensors, tensors[0].nbytes)),
    "allgather": ("all_gather", lambda outputs, *_: (outputs[0], sum(part.nbytes for part in outputs[0]))),
    "all_gather_single": ("all_gather", lambda output, *_: ([output], output.nbytes)),
    "reduce_scatter": ("reduce_scatter", lambda outputs, parts, *_: (outputs, sum(part.nbytes for part in parts[0]))),
    "reduce_scatter_single": ("reduce_scatter", lambda output, whole, *_: ([output], whole.nbytes)),
    "all_to_all_single": ("all_to_all", lambda output, whole, *_: ([output], whole.nbytes)),
    "reduce": ("reduce", lambda tensors, *_: (tensors, tensors[0].nbytes)),
    "gather": ("gather", lambda _, own, *__: (own, own[0].nbytes)),
    "scatter": ("scatter", lambda own, *_: (own, own[0].nbytes)),
}
_METHODS |= {old: _METHODS[new] for old, new in OLDER_GROUP_METHODS.items()}
_REAL = {name: method for name, method in vars(dist.ProcessGroup).items() if name in _METHODS}
_CARRY_GRADIENTS = ("reduce_scatter", "gather")


@contextmanager
def tapped(tracer: StepTracer, *, all_reduces_are_buckets: bool = False) -> Iterator[None]:
    """Time the collectives that Python code starts among all ranks, during a step."""
    world_size = dist.get_world_size()

    def tap(name: str) -> Callable[..., Any]:
        real, (kind, shape) = _REAL[name], _METHODS[name]
        maybe_bucket = all_reduces_are_buckets and kind == "all_reduce"

        def method(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
            launch = partial(real, group, *arguments, **keywords)
            # Some methods also take a bare tensor, which torch.distributed's functions never pass.
            bare = not name.endswith(("_single", "_base")) and not (arguments and isinstance(arguments[0], list))
            if not tracer.in_step or bare or group.size() != world_size:
                return launch()
            tensors, nbytes = shape(*arguments)
            if tensors[0].is_cpu and isinstance(tracer.lane, NcclLane):  # on the gloo beside NCCL, for control data
                return launch()
            # A hook's further collectives come from callbacks, outside autograd.
            gradients = kind in _CARRY_GRADIENTS or (maybe_bucket and inside_autograd())
            return tracer.collective(kind, tensors, nbytes, launch, gradients=gradients)

        return method

    for name in _REAL:
        setattr(dist.ProcessGroup, name, tap(name))
    try:
        yield
    finally:
        for name, real in _REAL.items():
            setattr(dist.ProcessGroup, name, real)


class GradientGroup(dist.ProcessGroup):
    """The group for gradient buckets. It hands everything to the real one, unchanged."""

    def __init__(self, real: dist.ProcessGroup, tracer: StepTracer, *, for_ddp: bool) -> None:
        super().__init__(real.rank(), real.size())  # type: ignore[call-arg]
        self._real = real
        self._tracer = tracer
        self._for_ddp = for_ddp

    def getBackendName(self) -> str:
        # Under the real backend's name, DDP's logger would look for that backend inside this group.
        return "dplab"

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        launch = partial(_REAL["allreduce"], self._real, tensors, options)
        if not self._tracer.in_step:
            return launch()
        tensor = tensors[0]
        gradients = tensor.dtype is not torch.int32  # else it is DDP's map of unused parameters
        if gradients and self._for_ddp and self._tracer.phase == "backward":
            return self._tracer.reducer_bucket(tensors, nbytes_of(tensor), launch)
        return self._tracer.collective("all_reduce", tensors, nbytes_of(tensor), launch, gradients=gradients)

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        return self._real.broadcast(tensors, options)

    def allgather(self, outputs: Any, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        return self._real.allgather(outputs, tensors, options)
