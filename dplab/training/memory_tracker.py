"""Counting the bytes that a rank holds in one step, by what they are for."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dplab.timeline.memory import Memory
from dplab.timeline.observations import HeldMemory
from dplab.tracing.torch_private import (
    base_of,
    cached_by_selective_checkpoints,
    local_part,
    storage_of,
    unseen_by_checkpoints,
)
from dplab.tracing.tracer import Observer
from dplab.training.strategies.base import Strategy


class Storages:
    """Views of one storage count once, under the first name that they are given."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def add(self, tensors: Iterable[Tensor | None]) -> int:
        storages = dict(storage_of(local_part(tensor)) for tensor in tensors if tensor is not None)
        added = sum(nbytes for key, nbytes in storages.items() if key not in self._seen)
        self._seen |= storages.keys()
        return added


class Activations(torch.autograd.graph.saved_tensors_hooks):
    """What autograd saves for backward, apart from weights."""

    def __init__(self) -> None:
        super().__init__(self._pack, lambda tensor: tensor)
        self._storages = Storages()
        self.nbytes = 0

    @unseen_by_checkpoints
    def _pack(self, tensor: Tensor) -> Tensor:
        base = base_of(tensor)
        if not isinstance(base, nn.Parameter):
            added = self._storages.add([tensor])
            # A batch may be a slice of a whole dataset, which backward does not keep alive.
            self.nbytes += added if base.requires_grad or tensor.is_sparse else min(added, tensor.nbytes)
        return tensor.detach()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.nbytes += self._storages.add(own for own in cached_by_selective_checkpoints() if isinstance(own, Tensor))


class MemoryTracker(Observer):
    """Follows a step's phases, and looks at each kind of tensor when there is most of it."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._saved: Activations | None = None
        self._activations = self._gathered = self._gradients = self._buckets = 0
        self._sent: list[Tensor] = []

    def on_bucket(self, bucket: Tensor) -> None:
        self._sent.append(bucket)

    def on_phase(self, phase: str) -> None:
        strategy = self._strategy
        if phase == "data":  # what earlier micro-batches have left
            self._gradients = Storages().add(strategy.gradients())
        elif phase == "forward":
            self._sent.clear()
            self._saved = Activations()
            self._saved.__enter__()
        elif phase == "backward" and self._saved:
            self._saved.__exit__()
            self._activations, self._saved = max(self._activations, self._saved.nbytes), None
            self._gathered = Storages().add(strategy.gathered())
        elif phase == "optimizer":
            storages = Storages()
            self._gradients = max(self._gradients, storages.add(strategy.gradients()))
            self._buckets = storages.add([*self._sent, *strategy.buffers()])
            self._sent.clear()

    def close(self) -> HeldMemory:
        storages, optimizer = Storages(), self._strategy.stepping_optimizer()
        weights = storages.add(self._strategy.weights())
        state = self._strategy.optimizer_state()
        memory = Memory(
            weights, self._gradients, self._buckets + self._gathered, storages.add(state), self._activations
        )
        return HeldMemory(memory, moments(optimizer))


def moments(optimizer: torch.optim.Optimizer) -> int:
    """How many tensors of a weight's own size the optimizer keeps for it."""
    counts = [
        sum(isinstance(value, Tensor) and value.shape == weight.shape for value in state.values())
        for weight, state in optimizer.state.items()
        if weight.numel() > 1
    ]
    return max(counts, default=0)
