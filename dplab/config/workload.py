"""What is trained."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dplab import checks

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A model, its data and its loss, defined in a cell and sent to every rank.

    model:      a function that returns an nn.Module, or an instance, which is copied.
    data:       a Dataset or DataLoader, or a function (rank, index) -> batch. An iterable one must shard itself.
    loss:       (model, batch) -> scalar tensor. `model` is the wrapped model.
    optimizer:  parameters -> Optimizer. The default is AdamW at its own defaults.
    batch_size: per rank and micro-batch. For a data function it only counts the samples.
    test_data:  a Dataset that `Lab.fit` evaluates the loss on after each epoch.
    metrics:    (model, batch) -> {name: mean over the batch}, evaluated beside the loss.
    """

    model: Any
    data: Any
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    name: str | None = None
    test_data: Any = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        _need_function("model", self.model, "model=lambda: MyNet()")
        _need_function("loss", self.loss, "loss=lambda model, batch: model(batch).mean()")
        if self.optimizer is not None:
            _need_function("optimizer", self.optimizer, "optimizer=lambda params: torch.optim.SGD(params)")
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", checks.whole_number("batch_size", self.batch_size, least=1))
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name={self.name!r} is not text; pass a str.")
        if self.metrics is not None:
            _need_function("metrics", self.metrics, 'metrics=lambda model, batch: {"accuracy": ...}')
        if self.test_data is not None and not (_is_dataset(self.test_data) and len(self.test_data)):
            raise TypeError(f"test_data is a {type(self.test_data).__name__}; pass a Dataset with at least one sample.")
        if _is_a(self.data, "DataLoader"):
            if self.batch_size is not None or self.collate_fn is not None:
                raise ValueError("A DataLoader has its own batch_size and collate_fn; leave them out of the Workload.")
        elif self.has_dataset:
            if _is_dataset(self.data) and len(self.data) == 0:
                raise ValueError("data is an empty Dataset; pass one with at least one sample.")
        elif not callable(self.data):
            raise TypeError(
                f"data is a {type(self.data).__name__}, which cannot be sharded; pass a Dataset, a DataLoader, "
                "or a function (rank, index) -> batch."
            )
        elif self.collate_fn is not None:
            raise ValueError("collate_fn applies to a Dataset only; let the data function return whole batches.")

    @property
    def has_dataset(self) -> bool:
        return _is_dataset(self.data) or _is_a(self.data, "DataLoader") or _is_a(self.data, "IterableDataset")

    def __repr__(self) -> str:
        return f"Workload({self.name or 'unnamed'})"


def _is_a(data: object, name: str) -> bool:
    """Of torch.utils.data, which need not have been imported."""
    return isinstance(data, getattr(sys.modules.get("torch.utils.data"), name, ()))


def _is_dataset(data: object) -> bool:
    indexed = hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")
    return indexed and not _is_a(data, "IterableDataset")


def _need_function(name: str, value: object, example: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} is a {type(value).__name__}, which cannot be called; write {example}.")
