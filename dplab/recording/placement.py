"""Where a user's wrapped model computes, and among whom."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dplab.tracing import torch_private


class Placement(NamedTuple):
    device: torch.device
    backend: str
    spans_all_ranks: bool  # each with its own data; not so beside tensor or pipeline parallelism


def placement_of(wrapper: Any) -> Placement:
    """By the model's own group: the default one may have another backend, and FSDP may keep its weights on the CPU."""
    group: Any
    parameters = list(wrapper.parameters())
    if isinstance(wrapper, DistributedDataParallel):
        device, group = parameters[0].device, wrapper.process_group
        ranks = group.size()
    else:
        sharded = max(
            (own for own in parameters if isinstance(own, DTensor)), key=lambda own: -own.device_mesh.ndim, default=None
        )
        if sharded is None:  # FSDP has left them gathered, after a forward without backward
            device, group, ranks = parameters[0].device, dist.group.WORLD, dist.get_world_size()
        else:
            mesh = sharded.device_mesh
            hybrid = mesh.ndim == 2 and sharded.placements[0].is_replicate()
            group, ranks = mesh.get_group(0), mesh.size() if hybrid else mesh.size(0)
            device = torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else sharded.device
    return Placement(device, torch_private.backend_name(group, device), ranks == dist.get_world_size())
