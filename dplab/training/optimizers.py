"""Remaking the user's optimizer with other options."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from dplab.errors import Refusal

_FUSIBLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def arguments_of(optimizer: Optimizer) -> dict[str, Any]:
    accepted = inspect.signature(type(optimizer)).parameters
    return {name: value for name, value in optimizer.defaults.items() if name in accepted}


def can_fuse(optimizer: Optimizer) -> bool:
    """False also if it is fused already."""
    return type(optimizer) in _FUSIBLE and not all(group["fused"] for group in optimizer.param_groups)


def fused(optimizer: Optimizer) -> Optimizer:
    """It must have no state yet."""
    if type(optimizer) not in _FUSIBLE:
        raise Refusal(
            f"fused_optimizer is for torch's Adam, AdamW and SGD, not {type(optimizer).__name__}; leave it out."
        )
    options: dict[str, Any] = {"fused": True, "foreach": None}
    return type(optimizer)([group | options for group in optimizer.param_groups], **arguments_of(optimizer) | options)
