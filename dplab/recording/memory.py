"""What a rank of a recorded job holds in one step, by what it is for. Nothing is hooked into the step for it."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dplab.recording.models import Model
from dplab.timeline.memory import Memory
from dplab.timeline.observations import HeldMemory
from dplab.tracing import graphs, torch_private
from dplab.training.memory_tracker import Storages, moments


def _weights(models: list[Model]) -> list[Tensor]:
    return [own for model in models if model.inner for own in model.inner.parameters()]


@cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith(torch_private.SAVED_PREFIX)]


def _saved_for_backward(loss: Tensor) -> Iterator[Tensor]:
    """As they are packed: unpacking would make activation checkpointing recompute them."""
    for node in graphs.nodes([loss]):
        for name in _saved_names(node.__class__):
            saved = getattr(node, name)
            for own in saved if isinstance(saved, tuple) else [saved]:
                if type(data := own.data) is Tensor and data.layout is torch.strided and not data.is_nested:
                    yield data


class MemoryCount:
    def __init__(self) -> None:
        self._activations = self._gradients = 0

    def before_backward(self, loss: Tensor, models: list[Model]) -> None:
        storages, nbytes = Storages(), 0
        storages.add(_weights(models))
        try:
            for saved in _saved_for_backward(loss):
                added = storages.add([saved])
                # A batch may be a slice of a whole dataset, which backward does not keep alive.
                nbytes += added if saved.requires_grad else min(added, saved.nbytes)
        except RuntimeError:  # the graph has been freed, which the user's backward is about to say
            return
        self._activations = max(self._activations, nbytes)

    def before_update(self, models: list[Model]) -> None:
        self._gradients = max(self._gradients, Storages().add(own.grad for own in _weights(models)))

    def close(self, models: list[Model], optimizers: Iterable[Any]) -> HeldMemory:
        storages, stepping = Storages(), [own for own in optimizers if hasattr(own, "state")]
        weights = storages.add(_weights(models))
        state = (value for own in stepping for values in own.state.values() for value in values.values())
        copied = (model for model in models if model.has_reducer and not model.settings.gradient_as_bucket_view)
        buckets = sum(own.nbytes for model in copied for own in model.description.parameters)
        held = storages.add(own for own in state if isinstance(own, Tensor))
        memory = Memory(weights, self._gradients, buckets, held, self._activations)
        return HeldMemory(memory, max(map(moments, stepping), default=0))
