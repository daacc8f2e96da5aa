"""Every use of a private name of torch. tests/test_private_names.py fails when one of them changes."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Do now what the next forward would do, so that the next step is already a steady one."""
    ddp.reducer._rebuild_buckets()


def bucket_members(ddp: DistributedDataParallel) -> list[list[torch.Tensor]]:
    """The parameters of each bucket, in launch order. Allocates a copy of the buckets for a moment."""
    return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def detach_reducer(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def sparse_nbytes(tensor: torch.Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes


def shapes_only() -> AbstractContextManager[Any]:
    """Libraries skip their checks of values on fake tensors, and not on plain meta tensors."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class _LoggerWithoutStatistics:
    def __init__(self, logger: Any) -> None:
        self._logger = logger  # the reducer holds it only weakly

    def set_runtime_stats_and_log(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)


def stop_logger_synchronising(ddp: DistributedDataParallel) -> None:
    """DDP's logger waits for the GPU in a wrapper's first 10 steps and every 100th.

    The lab makes a new wrapper for every bucket size, so it would otherwise measure mostly such steps.
    """
    ddp.logger = _LoggerWithoutStatistics(ddp.logger)  # type: ignore[assignment]
