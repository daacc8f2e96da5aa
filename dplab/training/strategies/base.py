"""What the training step asks of a strategy, and the answers of one that keeps a whole replica on each rank."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dplab.config.settings import Settings
from dplab.errors import Refusal
from dplab.training.comm_context import CommContext
from dplab.training.job import Job


class MissingGradients(Exception):
    """Backward has ended, and some parameter has had no gradient."""


class Strategy:
    waits_in_backward = False  # `backward` returns only once the gradients are averaged
    has_buckets = True  # the all-reduces that its gradients set off are the same in every step
    uses_streams = False  # on a GPU, compute waits for its side streams and not for its collectives
    takes_sparse_gradients = False

    def __init__(self, job: Job, comm: CommContext, settings: Settings) -> None:
        sparse = [parameter.name for parameter in job.description.parameters if parameter.sparse]
        if sparse and not self.takes_sparse_gradients:
            raise Refusal(f"{sparse[0]} has sparse gradients, which {settings.strategy} cannot reduce; use 'ddp'.")
        in_background = settings.powersgd_rank or settings.all_reduce != "backend"
        if in_background and any(isinstance(module, nn.SyncBatchNorm) for module in job.module.modules()):
            raise Refusal("The model's SyncBatchNorm would race with PowerSGD, the ring or the tree; leave one out.")
        self.job, self.comm, self.settings = job, comm, settings
        self.syncing = True
        self.model: nn.Module = self.wrap(job.module)
        job.find_parameters()
        self.optimizer = job.optimizer = job.optimizer or self.make_optimizer()

    @property
    def parameters(self) -> Sequence[Tensor]:
        return self.job.parameters

    @classmethod
    def load(cls, device: torch.device) -> None:
        """Import what it needs, while no time limit applies."""

    def wrap(self, module: nn.Module) -> nn.Module:
        """What the loss function is given."""
        return module

    def make_optimizer(self) -> torch.optim.Optimizer:
        return self.job.new_optimizer(self.job.module.parameters())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.syncing = False
        yield
        self.syncing = True

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def finish_reducing(self) -> None:
        """Afterwards the gradients that this rank steps with are the mean over all ranks."""

    def clip(self, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(self.parameters, max_norm)

    def step(self, scaler: torch.GradScaler) -> None:
        scaler.step(self.optimizer)
        scaler.update()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def settle(self) -> None:
        """Called once the first steps have shown the order of the gradients."""

    def buckets(self) -> Sequence[Sequence[Tensor]]:
        """The parameters whose gradients travel together, in launch order."""
        return by_dtype(self.parameters)

    def state_dict(self) -> dict[str, Any]:
        """The whole model's. All ranks call it together."""
        return self.job.module.state_dict()

    def close(self) -> None:
        """Remove whatever was attached to the model."""

    # What this rank holds, for the count of its memory.

    def weights(self) -> Iterable[Tensor]:
        return self.job.module.parameters()

    def gathered(self) -> Iterable[Tensor]:
        return ()

    def gradients(self) -> Iterable[Tensor | None]:
        return [parameter.grad for parameter in self.job.module.parameters()]

    def buffers(self) -> Iterable[Tensor]:
        """For communication, besides the buckets that it sends."""
        return ()

    def stepping_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer

    def optimizer_state(self) -> Iterable[Tensor]:
        states = self.stepping_optimizer().state.values()
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]


def by_dtype(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    gradients = [parameter.grad for parameter in parameters]
    if any(gradient is None for gradient in gradients):
        raise MissingGradients
    return gradients  # type: ignore[return-value]


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def views(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """`flat`, cut into the shapes of `like`."""
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def unflatten(flat: Tensor, into: Sequence[Tensor]) -> None:
    for tensor, part in zip(into, views(flat, into), strict=True):
        tensor.detach().copy_(part)
