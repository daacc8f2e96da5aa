"""A workload made real on one rank."""

from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from dplab import workloads
from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.errors import Refusal
from dplab.training.batches import Batches
from dplab.training.blocks import checkpointed, find_blocks
from dplab.training.embeddings.split import is_split
from dplab.training.model import build_module, describe, trainable
from dplab.training.optimizers import fused
from dplab.training.seeds import seed_everything
from dplab.training.sync_batch_norm import synchronise_batch_norm

if TYPE_CHECKING:
    from dplab.training.strategies.base import Strategy


class Job:
    """The model, optimizer and data. They outlive a change of bucket size."""

    def __init__(self, workload: Workload | str, settings: Settings, device: torch.device) -> None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        # The built-in factories can build on a GPU, which is far quicker.
        self._shards_weights = settings.spec.sharder == "fsdp" or settings.spec.stage == 3
        place = device if isinstance(workload, str) and not self._shards_weights else nullcontext()
        self.workload = workload = workloads.create(workload, device.type) if isinstance(workload, str) else workload
        self.device = device
        seed_everything(settings.seed)
        with place:
            self.module = build_module(workload)
        if is_split(self.module):
            raise Refusal(
                "The model's embeddings are already split; leave that to the lab, with split_embeddings=True."
            )
        if not self._shards_weights:  # else it need not fit whole, and its strategy moves it piece by piece
            self.module.to(device)
        if settings.sync_batch_norm:
            self.module = synchronise_batch_norm(self.module, device)
        self.description = describe(self.module, workload.name, settings.blocks)
        self._checkpointing = ExitStack()
        blocks = find_blocks(self.module, settings.blocks)
        self._checkpointing.enter_context(checkpointed(self.module, blocks, settings.activation_checkpointing))
        self.find_parameters()
        self.settings, self.batches = settings, Batches(workload, rank, world_size, settings, device)
        if self.batches.loader and (samples := self.batches.loader.samples_in_epoch):
            self.description = self.description._replace(dataset=(samples, self.batches.size))
        self.steps_done = 0
        self._shards_tensors = bool(settings.spec.sharder)
        self.optimizer: torch.optim.Optimizer | None = None
        self.ready_order: list[torch.Tensor] = []  # of the gradients, if earlier steps have shown it
        self.strategy: Strategy | None = None
        self._replicas_agree = False
        seed_everything(settings.seed + 1 + rank)  # the same weights everywhere, but each rank's own dropout

    def adopt(self, settings: Settings) -> None:
        """Those that need no new model."""
        if settings.batch_size != self.settings.batch_size:
            self.batches = Batches(self.workload, dist.get_rank(), dist.get_world_size(), settings, self.device)
        if settings.fused_optimizer != self.settings.fused_optimizer:
            self.optimizer = None
        self.settings = settings
        self.batches.resume()

    def find_parameters(self) -> None:
        """Again after wrapping: FSDP replaces them by shards, and a stale list would keep the whole model alive."""
        self.named = trainable(self.module)
        self.parameters = list(self.named.values())

    def new_optimizer(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        optimizer = (self.workload.optimizer or torch.optim.AdamW)(list(parameters))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise Refusal(f"The optimizer factory returned a {type(optimizer).__name__}; return an Optimizer.")
        if self._shards_tensors and getattr(optimizer, "needs_whole_tensors", False):
            raise Refusal(f"{type(optimizer).__name__} needs whole tensors, which this strategy cuts up; use 'zero1'.")
        return fused(optimizer) if self.settings.fused_optimizer else optimizer

    def scale_lr(self, factor: float) -> None:
        assert self.optimizer
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def copy_from_rank_0(self) -> None:
        """Once: a model factory may draw on more than the seed."""
        if not self._replicas_agree:
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                dense = tensor.detach().to(self.device).contiguous()
                dist.broadcast(dense, 0)
                tensor.detach().copy_(dense)
        self._replicas_agree = True

    def release_strategy(self) -> None:
        if self.strategy:
            self.strategy.close()
        self.strategy = None
