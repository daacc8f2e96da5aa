"""A rank's micro-batches, on its device."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from dplab.core.workload import DEFAULT_BATCH_SIZE, Workload
from dplab.worker.fingerprints import leading_size, sample_batch


class Batches:
    def __init__(self, workload: Workload, rank: int, world_size: int, seed: int, device: torch.device) -> None:
        self._workload = workload
        self._rank = rank
        self._device = device
        self.sample: list[torch.Tensor] = []  # of the latest batch
        self._indices = itertools.count()
        if workload.has_dataset:
            self._sampled = _epochs(workload, rank, world_size, seed)

    def next(self) -> tuple[Any, int]:
        """The next batch, and the number of samples in it."""
        workload = self._workload
        if workload.has_dataset:
            batch, samples = next(self._sampled)
        else:
            batch = workload.data(self._rank, next(self._indices))
            samples = workload.batch_size or leading_size(batch)
        self.sample = sample_batch(batch)
        return to_device(batch, self._device), samples


def _epochs(workload: Workload, rank: int, world_size: int, seed: int) -> Iterator[tuple[Any, int]]:
    sampler: DistributedSampler[Any] = DistributedSampler(workload.data, world_size, rank, seed=seed)
    size = workload.batch_size or DEFAULT_BATCH_SIZE
    loader = DataLoader(workload.data, size, sampler=sampler, collate_fn=workload.collate_fn)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for index, batch in enumerate(loader):
            yield batch, min(size, len(sampler) - index * size)


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu and not batch.is_sparse:
            batch = batch.pin_memory()  # a copy from pageable memory would wait for the GPU
        return batch.to(device, non_blocking=device.type == "cuda")
    if hasattr(batch, "to"):  # Hugging Face's BatchEncoding, PackedSequence and the like
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
