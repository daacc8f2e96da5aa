"""A rank's micro-batches, on its device."""

import copy
import itertools
import time
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch

from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.errors import Refusal
from dplab.tracing.fingerprints import leading_size, tensors_in
from dplab.training.loaders import Loader

_FETCHES_KEPT = 4096


class Batches:
    def __init__(
        self, workload: Workload, rank: int, world_size: int, settings: Settings, device: torch.device
    ) -> None:
        self._workload = workload
        self._device = device
        self.loader = Loader(workload, rank, world_size, settings) if workload.has_dataset else None
        self.size = self.loader.size if self.loader else settings.batch_size or workload.batch_size or 0
        self.can_resize = not self.loader or self.loader.can_resize
        self.on_host: Any = None  # the latest batch, as the workload gave it
        self.taken = 0
        self.fetch_s: deque[float] = deque(maxlen=_FETCHES_KEPT)
        self.ran_out = False
        self._given = 0  # samples in a batch of the data function
        self._fetch = lru_cache(1)(workload.data) if callable(workload.data) else workload.data
        self._repeating = False
        self._rank, self._settings = rank, settings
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
        """A DataLoader's workers and an iterable dataset go on instead, as they would in a job."""
        self._repeating = True
        if not self.loader or self.loader.can_repeat:
            self._next, self.taken = self._starting_at(index), index

    def resume(self) -> None:
        """For more steps after a pause. What workers have loaded meanwhile would hide how slow they are."""
        self._repeating = self.ran_out = False
        for _ in range(self.loader.prefetched if self.loader and self.taken else 0):
            self._next()

    def _starting_at(self, index: int) -> Callable[[], tuple[Any, int]]:
        if self.loader:
            return self.loader.batches(index).__next__
        return partial(self._recut if self._settings.batch_size else self._call, self._rank, itertools.count(index))

    def _call(self, rank: int, indices: Iterator[int]) -> tuple[Any, int]:
        batch = self._workload.data(rank, next(indices))
        return batch, self._workload.batch_size or leading_size(batch)

    def _recut(self, rank: int, indices: Iterator[int]) -> tuple[Any, int]:
        """The data function's batches, put end to end and cut to another size."""
        self._given = given = self._given or self._workload.batch_size or leading_size(self._fetch(rank, 0))
        first = next(indices) * self.size
        batches = [
            self._fetch(rank, own) for own in range(first // max(given, 1), -(-(first + self.size) // max(given, 1)))
        ]
        columns = zip(*map(tensors_in, batches), strict=True)

        def recut(_: torch.Tensor) -> torch.Tensor:
            parts = next(columns)
            if not parts[0].dim() or len(parts[0]) != given or len({own.shape for own in parts}) > 1:
                shapes = " and ".join(dict.fromkeys(str(list(own.shape)) for own in parts))
                raise Refusal(
                    f"batch_size cuts the data function's batches of {given} samples anew, but they hold a tensor of "
                    f"{shapes}; pass a Dataset, or set the size in the function."
                )
            return torch.cat(parts)[first % given :][: self.size].clone()

        return map_tensors(batches[0], recut), self.size


def map_tensors(
    batch: Any, function: Callable[[torch.Tensor], Any], movable: Callable[[Any], Any] | None = None
) -> Any:
    """`movable` is for what has a `to` of its own: a PackedSequence, a graph and the like."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = {key: map_tensors(value, function, movable) for key, value in batch.items()}
        if isinstance(batch, UserDict):  # such as Hugging Face's BatchEncoding
            (batch := copy.copy(batch)).data = mapped
            return batch
        return mapped
    if isinstance(batch, tuple | list) and not hasattr(batch, "to"):
        items = [map_tensors(item, function, movable) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return movable(batch) if movable and hasattr(batch, "to") else batch


def to_device(batch: Any, device: torch.device) -> Any:
    def move(own: torch.Tensor) -> torch.Tensor:
        if device.type == "cuda" and own.is_cpu and not own.is_sparse:
            own = own.pin_memory()  # a copy from pageable memory would wait for the GPU
        return own.to(device, non_blocking=device.type == "cuda")

    return map_tensors(batch, move, lambda own: own.to(device))
