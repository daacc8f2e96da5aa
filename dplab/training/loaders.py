"""A rank's share of a Dataset or DataLoader, epoch after epoch."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from dplab.config.settings import Settings
from dplab.config.workload import DEFAULT_BATCH_SIZE, Workload
from dplab.errors import Refusal
from dplab.tracing.fingerprints import leading_size
from dplab.training.seeds import seeded

_EPOCHS_PICTURED = 3
_SAMPLES_PICTURED = 4096
_KEPT = ("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor",
         "persistent_workers", "generator")  # fmt: skip


def _shuffles(loader: DataLoader[Any]) -> bool | None:
    """None if its order is more than that."""
    sampler = loader.sampler
    if loader.batch_size is None:
        return None
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        return True
    return (
        sampler.shuffle
        if type(sampler) is DistributedSampler
        else False
        if type(sampler) is SequentialSampler
        else None
    )


class Loader:
    """It keeps a DataLoader's own workers and options, and replaces only which samples it takes."""

    def __init__(self, workload: Workload, rank: int, world_size: int, settings: Settings) -> None:
        data, self._settings = workload.data, settings
        if not isinstance(data, DataLoader):
            size, iterable = workload.batch_size or DEFAULT_BATCH_SIZE, isinstance(data, IterableDataset)
            data = DataLoader(data, size, shuffle=not iterable, collate_fn=workload.collate_fn)
        self._given: DataLoader[Any] = data
        self._iterable, self._shuffle = isinstance(data.dataset, IterableDataset), _shuffles(data)
        # Without the sampler every rank takes all the data, in the same order.
        self._place = (world_size, rank) if settings.distributed_sampler else (1, 0)
        self.can_resize = data.batch_size is not None
        if settings.batch_size and not self.can_resize:
            raise Refusal("This DataLoader makes its own batches, so batch_size cannot apply; leave it out.")
        samplers = data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None)
        if self._shuffle is None and any(getattr(own, "num_replicas", 1) > 1 for own in samplers):
            raise Refusal("This sampler already takes one rank's share, the same on all; pass one for a single GPU.")
        self.prefetched = data.num_workers * (data.prefetch_factor or 0)
        self.size = settings.batch_size or data.batch_size or 0
        self.can_repeat = not (self._iterable or data.num_workers)
        self._collates = data.batch_sampler is not None
        self.collate_fn = data.collate_fn if self._collates else None
        self.orders: list[tuple[int, list[int]]] = []  # for the first epochs: this rank's samples

    @property
    def samples_in_epoch(self) -> int | None:
        """On all ranks. None unless the batches of every epoch are known beforehand."""
        if self._iterable or self._shuffle is None:
            return None
        count, ranks = len(self._given.dataset), self._place[0]  # type: ignore[arg-type]
        return math.ceil(count / ranks) // self.size * self.size * ranks if self._given.drop_last else count

    def batches(self, skipped: int = 0) -> Iterator[tuple[Any, int]]:
        """Each with its number of samples, without end."""
        given, indices = self._given, list[Any]()  # refilled for each epoch, so that workers can persist
        options = {name: getattr(given, name) for name in _KEPT}
        if given.num_workers:  # only a fork has the classes that a cell has defined
            options["multiprocessing_context"] = given.multiprocessing_context or "fork"
        if self._iterable:
            loader = DataLoader(given.dataset, self.size or None, drop_last=given.drop_last, **options)
        else:
            order: Any = {"batch_sampler": indices} if self._collates else {"batch_size": None, "sampler": indices}
            loader = DataLoader(given.dataset, **order, **options)
        for epoch in itertools.count():
            shuffled_as = epoch * self._settings.set_epoch
            for own in (given.dataset, given.sampler, given.batch_sampler):
                getattr(own, "set_epoch", int)(shuffled_as)
            if not self._iterable:
                indices[:] = self._indices(epoch, shuffled_as)
                if indices and skipped >= len(indices):
                    skipped -= len(indices)
                    continue
                indices[:], skipped = indices[skipped:], 0
            position = -1
            for position, batch in enumerate(loader):
                counted = self._collates and not self._iterable
                yield batch, len(indices[position]) if counted else leading_size(batch) or self.size
            if position < 0:
                raise Refusal(
                    f"The data has no batch for this rank in epoch {epoch}. Give each rank at least one batch, and "
                    "let an iterable dataset start again each time."
                )

    def _indices(self, epoch: int, shuffled_as: int) -> list[Any]:
        given, (ranks, rank), seed = self._given, self._place, self._settings.seed
        if self._shuffle is None:  # every rank draws the same batches, and they take turns
            with seeded(seed + shuffled_as):
                drawn = list(given.sampler if self.can_resize or given.batch_sampler is None else given.batch_sampler)
            every = self._batched(drawn) if self.can_resize else drawn
            return every[rank : len(every) // ranks * ranks : ranks]
        sampler = DistributedSampler[Any](given.dataset, ranks, rank, self._shuffle, seed)
        sampler.set_epoch(shuffled_as)
        order = list(sampler)
        if epoch < _EPOCHS_PICTURED:
            self.orders.append((epoch, order[:_SAMPLES_PICTURED]))
        return self._batched(order)

    def _batched(self, order: list[Any]) -> list[list[Any]]:
        end = len(order) - (len(order) % self.size if self._given.drop_last else 0)
        return [order[first : first + self.size] for first in range(0, end, self.size)]
