"""What a call of a collective is: its tensors, its group, and what it is for."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.timeline.tables import ALL_RANKS, Group
from dplab.tracing import torch_private
from dplab.tracing.patches import Call
from dplab.tracing.sites import site_of, stack

_CPU = torch.device("cpu")
# The last holds the wrapper of a deprecated function.
_PASSING_ON = ("dplab.tracing.", "torch._dynamo.", "torch._compile", "torch._ops", "deepspeed.comm.",
               "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger",
               "torch.distributed._functional_collectives", "_py_warnings")  # fmt: skip
_SHARDING = ("torch.distributed.fsdp.", "torch.distributed.optim.", "deepspeed.")
_STRATEGIES = "dplab.training.strategies."
_SPLIT_EMBEDDINGS = "dplab.training.embeddings.exchange"
_DDP = ("torch.nn.parallel.distributed", "torch.distributed.algorithms.", "torch.distributed.utils")
_BATCH_NORM = ("torch.nn.modules._functions", "dplab.training.sync_batch_norm")
_MOST_FRAMES = 24


class Route(NamedTuple):
    """Where a group sends tensors of one device."""

    group: Group
    backend: str


def tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    else:
        for part in argument:
            yield from tensors_in(part)


def whole_of(call: Call) -> list[Tensor]:
    """The tensors whose bytes are the collective's size."""
    position = call.signature.whole
    return [] if position is None else list(tensors_in(call.arguments[position]))


def device_of(call: Call, tensors: list[Tensor]) -> torch.device:
    return (
        tensors[0].device if tensors else next((own.device for own in call.arguments if hasattr(own, "device")), _CPU)
    )


def route_of(group: dist.ProcessGroup, device: torch.device) -> Route:
    ranks = ALL_RANKS if group is dist.group.WORLD else Group(group.group_name, torch_private.ranks_of(group))
    return Route(ranks, torch_private.backend_name(group, device))


def peer_of(call: Call, group: Group) -> int:
    """The other end of a send or receive; -1 if there is none, or it may be anyone."""
    if call.signature.kind not in ("send", "recv") or len(call.arguments) < 3:
        return -1
    return group.ranks[call.arguments[1]] if group.ranks else int(call.arguments[1])


def is_synchronous(call: Call) -> bool:
    """Whether its caller goes on only once it is done, or on a GPU, ordered on its own stream."""
    return not call.from_cpp and not getattr(call.arguments[-1] if call.arguments else None, "asyncOp", True)


def is_uneven(call: Call, tensors: list[Tensor]) -> bool:
    """NCCL coalesces one collective for each part, and the Work of that has no future to go by."""
    listed = not call.from_cpp and call.signature.kind in ("all_gather", "reduce_scatter")
    return listed and len({tensor.shape for tensor in tensors}) > 1


def _callers() -> Iterator[FrameType]:
    return itertools.islice(stack(sys._getframe(1)), _MOST_FRAMES)


def carries_objects(tensors: list[Tensor]) -> bool:
    """all_gather_object and its kin read their result at once, which blocks the host on NCCL too."""
    pickled = bool(tensors) and tensors[0].dtype in (torch.uint8, torch.int64)
    return pickled and any(frame.f_code.co_name.endswith(("_object", "_object_list")) for frame in _callers())


class Purpose(NamedTuple):
    name: str
    first_bucket: int | None = None  # if it carries a bucket, the number of its model's first
    site: str = ""


def purpose_of(call: Call, tensors: list[Tensor], reducing: bool, bucketed: Mapping[int, int]) -> Purpose:
    """By who calls. `reducing`: in backward or just after. `bucketed`: by a parameter's id, its first bucket."""
    kind = call.signature.kind
    if kind == "all_reduce" and (parameter := torch_private.parameter_being_accumulated()) is not None:
        if tensors[0].dtype is torch.int32:  # DDP's map of unused parameters
            return Purpose("internal")
        # On NCCL a hook's callbacks run at once, and their all-reduces are more of the same bucket.
        follows = not call.from_cpp and any(frame.f_globals.get("__name__") == "torch.futures" for frame in _callers())
        return Purpose("gradients", None if follows else bucketed.get(id(parameter)))
    modules = ((own, own.f_globals.get("__name__", "")) for own in _callers())
    frame, module = next(((own, name) for own, name in modules if not name.startswith(_PASSING_ON)), (None, ""))
    if module == _SPLIT_EMBEDDINGS:
        if kind == "broadcast" or tensors[0].dtype is torch.uint8:
            return Purpose("internal" if kind == "broadcast" else "row_mask")
        return Purpose("gradients", 0 if bucketed else None)
    if module.startswith((*_SHARDING, _STRATEGIES)):
        if kind in ("all_gather", "broadcast", "scatter"):
            return Purpose("weights")
        # HSDP's all-reduce follows a reduce-scatter of the same bucket.
        is_bucket = kind == "reduce_scatter" or module.startswith(_STRATEGIES)
        return Purpose("gradients", 0 if is_bucket else None) if reducing else Purpose("internal")
    if frame and module.startswith(_DDP):
        if "comm_hooks" in module:
            return Purpose("gradients")
        return Purpose("buffers" if frame.f_code.co_name == torch_private.BUFFER_BROADCAST else "internal")
    if call.from_cpp and kind == "all_reduce" and torch_private.in_autograd_callback():  # static_graph's first step
        return Purpose("internal") if tensors[0].dtype is torch.int32 else Purpose("gradients", 0 if bucketed else None)
    return Purpose("batch_norm") if module in _BATCH_NORM else Purpose("own", site=site_of(frame))
