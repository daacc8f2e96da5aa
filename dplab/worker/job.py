"""A workload made real on one rank."""

import torch

from dplab.core.errors import Refusal
from dplab.core.workload import Workload
from dplab.worker.batches import Batches
from dplab.worker.model import build_module, describe, seed_everything, trainable


class Job:
    """The model, optimizer and data. They outlive a change of bucket size."""

    def __init__(self, workload: Workload, seed: int, rank: int, world_size: int, device: torch.device) -> None:
        self.workload = workload
        self.device = device
        seed_everything(seed)
        self.module = build_module(workload).to(device)
        self.description = describe(self.module, workload.name)
        self.named = trainable(self.module)
        self.parameters = list(self.named.values())
        self.elements = sum(parameter.numel() for parameter in self.parameters)
        self.optimizer = (workload.optimizer or torch.optim.AdamW)(list(self.module.parameters()))
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise Refusal(
                f"The optimizer factory returned a {type(self.optimizer).__name__}; return a torch.optim.Optimizer."
            )
        self.batches = Batches(workload, rank, world_size, seed, device)
        self.replicas_agree = False
        seed_everything(seed + 1 + rank)  # the same weights everywhere, but each rank's own dropout
