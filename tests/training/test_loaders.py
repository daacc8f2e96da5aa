"""A real DataLoader as a workload's data."""

import os

import pytest
import torch
import torch.distributed as dist
from support import models
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import dplab
from dplab.training.loaders import Loader

ROWS = torch.randn(20, 16, generator=torch.Generator().manual_seed(0))


def seen(lab, data, steps, folder, **settings):
    """For each rank, its batches."""

    def loss(model, batch):
        with (folder / str(dist.get_rank())).open("a") as file:
            print(batch.tolist(), file=file)
        return model(ROWS[:2]).sum()

    run = lab.run(models.small(data=data, loss=loss), steps=steps, warmup=0, trace_every=1, **settings)
    batches = [list(map(eval, (folder / str(rank)).read_text().splitlines())) for rank in range(2)]
    return batches, run


def test_its_order_and_drop_last_are_kept_and_ranks_share_the_samples(lab, tmp_path):
    batches, run = seen(lab, DataLoader(range(14), batch_size=3, drop_last=True), 3, tmp_path)
    assert batches == [[[0, 2, 4], [6, 8, 10], [0, 2, 4]], [[1, 3, 5], [7, 9, 11], [1, 3, 5]]]
    assert set(run.steps["samples"]) == {3}


def test_its_workers_and_collate_function_run_and_persist(lab, tmp_path):
    def collate(samples):
        return torch.tensor([os.getpid(), get_worker_info().id, *samples])

    loader = DataLoader(
        range(8),
        batch_size=2,
        shuffle=True,
        num_workers=2,
        collate_fn=collate,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    next(iter(loader))  # as a user may try it out first
    batches, run = seen(lab, loader, 4, tmp_path)
    pids = {own[0] for rank in batches for own in rank}
    assert len(pids) == 4 and not pids & set(lab.pids) and set(run.steps["samples"]) == {2}
    first, second = ([sample for rank in batches for own in rank[at : at + 2] for sample in own[2:]] for at in (0, 2))
    assert sorted(first) == sorted(second) == list(range(8)) and first != second


def test_a_sampler_of_its_own_is_drawn_once_and_dealt_out(lab, tmp_path):
    sampler = WeightedRandomSampler([1] * 12, 12, replacement=False)
    batches, _ = seen(lab, DataLoader(range(12), sampler=sampler, batch_size=5), 3, tmp_path, batch_size=2)
    assert sorted(sample for rank in batches for own in rank for sample in own) == list(range(12))


def test_a_batch_sampler_keeps_its_batches(lab, tmp_path):
    loader = DataLoader(range(9), batch_sampler=[[0], [1, 2], [3, 4, 5], [6], [7, 8]])
    batches, run = seen(lab, loader, 3, tmp_path)
    assert batches == [[[0], [3, 4, 5], [0]], [[1, 2], [6], [1, 2]]]
    assert list(run.steps.query("rank == 0")["samples"]) == [1, 3, 1]


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_iterable_dataset_shards_itself_and_starts_again(lab, tmp_path, wrapped):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(dist.get_rank(), 8, 2))

    batches, _ = seen(lab, DataLoader(Stream(), num_workers=1) if wrapped else Stream(), 3, tmp_path, batch_size=2)
    assert batches == [[[0, 2], [4, 6], [0, 2]], [[1, 3], [5, 7], [1, 3]]]


def test_fit_counts_the_batches_that_drop_last_leaves(lab):
    workload = models.small(data=DataLoader(list(zip(ROWS, ROWS, strict=True)), batch_size=4, drop_last=True))
    assert lab.fit(workload, epochs=2).progress[-1][:2] == (4, 32)


def test_two_batch_sizes_are_refused():
    with pytest.raises(ValueError, match="has its own batch_size"):
        dplab.Workload(models.layers, DataLoader(ROWS), models.mse, batch_size=4)


def test_a_sampler_that_is_already_one_ranks_is_refused():
    loader = DataLoader(ROWS, batch_sampler=BatchSampler(DistributedSampler(ROWS, 2, 0), 2, False))
    with pytest.raises(ValueError, match="already takes one rank's share"):
        Loader(models.small(data=loader), 1, 2, dplab.Settings())
