"""torch's own DistributedDataParallel."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from dplab.config.settings import POWERSGD_START
from dplab.tracing import torch_private
from dplab.training.embeddings.split import join_embeddings, row_bucket, split_embeddings
from dplab.training.strategies.base import MissingGradients, Strategy

_COMPRESSION_HOOKS = {"bf16": default_hooks.bf16_compress_hook, "fp16": default_hooks.fp16_compress_hook}


class TorchDDP(Strategy):
    model: DistributedDataParallel
    waits_in_backward = True
    takes_sparse_gradients = True

    def wrap(self, module: nn.Module) -> nn.Module:
        settings = self.settings
        options: dict[str, Any] = settings.ddp_kwargs() | {"init_sync": False}
        if settings.compile:
            torch.compiler.reset()  # graphs are cut at the buckets, so the last run's are of no use
            module = torch.compile(module, backend=settings.compile)  # type: ignore[assignment]
        if settings.split_embeddings:
            split_embeddings(module)
        if self.job.ready_order:
            ddp = torch_private.ddp_with_final_buckets(module, self.job.ready_order, **options)
        else:
            ddp = DistributedDataParallel(module, **options)
        torch_private.stop_logger_synchronising(ddp)
        self._register_hook(ddp)
        self._elements = sum(
            parameter.numel() for parameter in torch_private.weights_of(ddp) if parameter.requires_grad
        )
        return ddp

    def _register_hook(self, ddp: DistributedDataParallel) -> None:
        # A hook must not refer to the wrapper: that cycle passes through C++ and would never be collected.
        settings, comm = self.settings, self.comm
        if settings.gradient_dtype:
            compress = _COMPRESSION_HOOKS[settings.gradient_dtype]
            # Under its own name DDP refuses the bf16 hook without NCCL, although gloo can reduce bf16.
            ddp.register_comm_hook(None, lambda state, bucket: compress(state, bucket))
        elif settings.powersgd_rank:

            def low_rank(state: Any, bucket):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  DDP checks them
                # The hook waits for collectives inside callbacks, which would use up gloo's two threads.
                reduce = lambda: powerSGD_hook.powerSGD_hook(state, bucket).wait()  # noqa: E731
                return comm.in_background(bucket.buffer(), reduce).get_future()

            state = powerSGD_hook.PowerSGDState(None, settings.powersgd_rank, start_powerSGD_iter=POWERSGD_START)
            ddp.register_comm_hook(state, low_rank)

    def no_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.model.no_sync()

    def finish_reducing(self) -> None:
        tracer = self.comm.tracer
        if tracer.in_step and tracer.step.traced:
            reduced = tracer.collectives.reduced_elements >= self._elements and torch_private.has_reduced(self.model)
        else:
            reduced = torch_private.has_reduced(self.model) and any(own.grad is not None for own in self.parameters)
        if not reduced:
            raise MissingGradients

    def settle(self) -> None:
        torch_private.rebuild_buckets(self.model)

    def buckets(self) -> Sequence[Sequence[Tensor]]:
        return [*torch_private.bucket_members(self.model), *row_bucket(self.model)]

    def buffers(self) -> Sequence[Tensor]:
        """With a compression hook, DDP's own buckets are not the ones that are sent."""
        hidden = self.settings.gradient_dtype and not self.settings.gradient_as_bucket_view
        return torch_private.bucket_copies(self.model) if hidden else []

    def close(self) -> None:
        torch_private.detach_reducer(self.model)
        if self.settings.split_embeddings:
            join_embeddings(self.model.module)
