"""torch's own DistributedDataParallel."""

import inspect
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from dplab.core.errors import Refusal
from dplab.core.settings import Settings
from dplab.worker import torch_private

_COMPRESSION_HOOKS = {"bf16": default_hooks.bf16_compress_hook, "fp16": default_hooks.fp16_compress_hook}
_ACCEPTED = inspect.signature(DistributedDataParallel).parameters
TAKES_CAP_LISTS = "bucket_cap_mb_list" in _ACCEPTED


class TorchDDP:
    def __init__(self, module: nn.Module, group: dist.ProcessGroup, settings: Settings, *, in_step: bool) -> None:
        """`in_step`: the replicas already hold the same weights."""
        options = settings.ddp_kwargs()
        if settings.bucket_cap_mb_list and not TAKES_CAP_LISTS:
            raise Refusal(f"torch {torch.__version__} has no bucket_cap_mb_list; use bucket_cap_mb.")
        if "forward_sync_buffers" not in _ACCEPTED:  # its name before torch 2.13
            options["broadcast_buffers"] = options.pop("forward_sync_buffers", True)
        self.model = DistributedDataParallel(module, process_group=group, init_sync=not in_step, **options)
        if settings.gradient_dtype:
            hook = _COMPRESSION_HOOKS[settings.gradient_dtype]
            # Under its own name DDP refuses the bf16 hook without NCCL, although gloo can reduce bf16.
            self.model.register_comm_hook(group, lambda state, bucket: hook(state, bucket))
        torch_private.stop_logger_synchronising(self.model)

    def no_sync(self) -> AbstractContextManager[None]:
        return self.model.no_sync()

    def settle(self) -> None:
        torch_private.rebuild_buckets(self.model)

    def buckets(self) -> list[list[torch.Tensor]]:
        return torch_private.bucket_members(self.model)

    def close(self) -> None:
        torch_private.detach_reducer(self.model)
