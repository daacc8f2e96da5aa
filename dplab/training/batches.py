"""A rank's micro-batches, on its device."""

import copy
import itertools
import math
import time
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from dplab.config.settings import Settings
from dplab.config.workload import DEFAULT_BATCH_SIZE, Workload
from dplab.errors import Refusal
from dplab.tracing.fingerprints import leading_size

_FETCHES_KEPT = 4096
_EPOCHS_PICTURED = 3
_SAMPLES_PICTURED = 4096


class Batches:
    def __init__(
        self, workload: Workload, rank: int, world_size: int, settings: Settings, device: torch.device
    ) -> None:
        self._workload = workload
        self._device = device
        self.size = workload.batch_size or DEFAULT_BATCH_SIZE
        self.on_host: Any = None  # the latest batch, as the workload gave it
        self.taken = 0
        self.fetch_s: deque[float] = deque(maxlen=_FETCHES_KEPT)
        self.ran_out = False
        self._repeating = False
        self.orders: list[tuple[int, list[int]]] = []  # for the first epochs: this rank's samples
        self._rank, self._world_size, self._settings = rank, world_size, settings
        self._next = self._starting_at(0)
        if not (workload.has_dataset or (settings.distributed_sampler and settings.set_epoch)):
            raise Refusal(
                "distributed_sampler and set_epoch apply to a Dataset, and this workload's data is a function."
            )

    def next(self) -> tuple[Any, int]:
        """The next batch, and the number of samples in it."""
        start = time.perf_counter()
        try:
            self.on_host, self._samples = self._next()
        except Exception:
            if not self._repeating:
                raise
            self.ran_out = True  # as a data function that draws on an iterator may; the peers must not hang for it
        self.taken += 1
        self.fetch_s.append(time.perf_counter() - start)
        return to_device(self.on_host, self._device), self._samples

    def repeat_from(self, index: int) -> None:
        self._next, self.taken, self._repeating = self._starting_at(index), index, True

    def _starting_at(self, index: int) -> Callable[[], tuple[Any, int]]:
        if self._workload.has_dataset:
            return self._epochs(self._rank, self._world_size, self._settings, index).__next__
        return partial(self._call, self._rank, itertools.count(index))

    def _call(self, rank: int, indices: Iterator[int]) -> tuple[Any, int]:
        batch = self._workload.data(rank, next(indices))
        return batch, self._workload.batch_size or leading_size(batch)

    def _epochs(self, rank: int, world_size: int, settings: Settings, skipped: int) -> Iterator[tuple[Any, int]]:
        dataset = self._workload.data
        # Without the sampler every rank shuffles all the data, from the same seed.
        place = (world_size, rank) if settings.distributed_sampler else (1, 0)
        sampler: DistributedSampler[Any] = DistributedSampler(dataset, *place, seed=settings.seed)
        first_epoch, skipped = divmod(skipped, math.ceil(len(sampler) / self.size))
        for epoch in itertools.count(first_epoch):
            if settings.set_epoch:
                sampler.set_epoch(epoch)
            order = list(sampler)
            if epoch < _EPOCHS_PICTURED:
                self.orders.append((epoch, order[:_SAMPLES_PICTURED]))
            order, skipped = order[skipped * self.size :], 0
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
