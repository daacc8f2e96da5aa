"""A rank's micro-batches, on its device."""

import copy
import itertools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from dplab.config.settings import Settings
from dplab.config.workload import DEFAULT_BATCH_SIZE, Workload
from dplab.errors import Refusal
from dplab.tracing.fingerprints import Sample, leading_size, sample_batch

_EPOCHS_PICTURED = 3
_SAMPLES_PICTURED = 4096


class Batches:
    def __init__(
        self, workload: Workload, rank: int, world_size: int, settings: Settings, device: torch.device
    ) -> None:
        self._workload = workload
        self._device = device
        self.size = workload.batch_size or DEFAULT_BATCH_SIZE
        self.sample: list[Sample] = []  # of the latest batch
        self.orders: list[tuple[int, list[int]]] = []  # for the first epochs: this rank's samples
        if workload.has_dataset:
            self._next: Callable[[], tuple[Any, int]] = self._epochs(rank, world_size, settings).__next__
        elif settings.distributed_sampler and settings.set_epoch:
            self._next = partial(self._call, rank, itertools.count())
        else:
            raise Refusal(
                "distributed_sampler and set_epoch apply to a Dataset, and this workload's data is a function."
            )

    def next(self) -> tuple[Any, int]:
        """The next batch, and the number of samples in it."""
        batch, samples = self._next()
        self.sample = sample_batch(batch)
        return to_device(batch, self._device), samples

    def _call(self, rank: int, indices: Iterator[int]) -> tuple[Any, int]:
        batch = self._workload.data(rank, next(indices))
        return batch, self._workload.batch_size or leading_size(batch)

    def _epochs(self, rank: int, world_size: int, settings: Settings) -> Iterator[tuple[Any, int]]:
        dataset = self._workload.data
        # Without the sampler every rank shuffles all the data, from the same seed.
        place = (world_size, rank) if settings.distributed_sampler else (1, 0)
        sampler: DistributedSampler[Any] = DistributedSampler(dataset, *place, seed=settings.seed)
        for epoch in itertools.count():
            if settings.set_epoch:
                sampler.set_epoch(epoch)
            order = list(sampler)
            if epoch < _EPOCHS_PICTURED:
                self.orders.append((epoch, order[:_SAMPLES_PICTURED]))
            for index, batch in enumerate(
                DataLoader(dataset, self.size, sampler=order, collate_fn=self._workload.collate_fn)
            ):
                yield batch, min(self.size, len(order) - index * self.size)


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu and not batch.is_sparse:
            batch = batch.pin_memory()  # a copy from pageable memory would wait for the GPU
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, Mapping):
        moved = {key: to_device(value, device) for key, value in batch.items()}
        if isinstance(batch, UserDict):  # such as Hugging Face's BatchEncoding, whose own `to` waits for the GPU
            (batch := copy.copy(batch)).data = moved
            return batch
        return moved
    if hasattr(batch, "to"):  # PackedSequence, a graph and the like
        return batch.to(device)
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
