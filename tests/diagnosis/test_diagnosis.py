"""Each fault is planted in a real run, and must come first. Sleeps stand in for compute, to steady the times."""

import time

import msgspec
import pytest
import torch
from support import models
from support.loops import loop
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dplab


class Busy(nn.Module):
    """Takes `ms` in forward, and twice that in backward."""

    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def forward(self, inputs):
        time.sleep(self.ms / 1e3)
        outputs = inputs.tanh()
        outputs.register_hook(lambda _: time.sleep(self.ms / 500))
        return outputs


def steady(*extra, width=128, **changes):
    """A step of about 120 ms, with 0.5 MiB of gradients."""

    def model():
        return nn.Sequential(
            *(m for _ in range(8) for m in (nn.Linear(width, width), Busy(5))), *(make() for make in extra)
        )

    return models.wide(width=width, model=model, **changes)


def delayed(seconds):
    return lambda rank, index: (time.sleep(seconds(rank, index)), models.regression_batch(rank, index, 128))[1]


def slow_forward(model, batch):
    time.sleep(0.08 * (torch.distributed.get_rank() == 0))
    return models.mse(model, batch)


def with_large_buffer():
    module = nn.Identity()
    module.register_buffer("mask", torch.ones(2**19))
    return module


def link(gbps, latency_us=0):
    return dplab.Link(gbps=gbps, latency_us=latency_us)


PLANTED = {
    "slow_link": (steady(), {"link": link(0.015)}),
    "straggler": (steady(data=delayed(lambda rank, index: 0.08 * rank)), {}),
    "uneven_work": (steady(data=delayed(lambda rank, index: 0.1 * ((rank + index) % 2))), {}),
    "stalls": (steady(data=delayed(lambda rank, index: 0.3 * (index % 3 == 0))), {"steps": 9}),
    "slow_data": (steady(data=delayed(lambda rank, index: 0.08)), {}),
    "buckets_too_large": (steady(), {"link": link(0.06), "bucket_cap_mb": 100}),
    "buckets_too_small": (steady(), {"link": link(10, 6000), "bucket_cap_mb": 0}),
    "tail_tensor": (models.tied(20_000, 64), {"link": link(0.3)}),
    "no_sync": (steady(), {"link": link(0.1), "accumulate": 4, "no_sync": False, "steps": 2}),
    "find_unused_parameters": (steady(), {"find_unused_parameters": True}),
    "buffer_broadcast": (steady(with_large_buffer), {"link": link(0.3)}),
    "sync_batch_norm": (steady(*[lambda: nn.BatchNorm1d(128)] * 25), {"link": link(10, 1000), "sync_batch_norm": True}),
    "identical_data": (steady(data=lambda rank, index: models.regression_batch(0, index, 128)), {}),
    "set_epoch": (steady(data=TensorDataset(*torch.randn(2, 128, 128))), {"set_epoch": False}),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_comes_first(lab, name):
    workload, settings = PLANTED[name]
    diagnosis = dplab.diagnose(lab.run(workload, **{"steps": 5} | settings))
    assert diagnosis[0].name == name, diagnosis
    assert diagnosis[0].evidence and diagnosis[0].fix


def test_a_straggler_is_named_with_its_phase_and_cost(lab3):
    (finding, *_) = dplab.diagnose(lab3.run(steady(loss=slow_forward), steps=5))
    assert (finding.rank, finding.title) == (0, "Rank 0 straggles in forward")
    assert finding.cost_ms == pytest.approx(80, rel=0.4)


@pytest.mark.parametrize("mistake", ["set_epoch", "identical_data"])
def test_mistakes_with_the_sampler_in_a_recording(lab, tmp_path, mistake):
    dataset = TensorDataset(*torch.randn(2, 32, 16))

    def train(rank, device):
        model = nn.parallel.DistributedDataParallel(models.layers())
        optimizer = torch.optim.SGD(model.parameters())
        loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset) if mistake == "set_epoch" else None)
        with dplab.record(model, optimizer, tmp_path):
            for _ in range(2):
                for batch in loader:
                    models.mse(model, batch).backward()
                    optimizer.step()

    lab.call(train)
    assert dplab.diagnose(dplab.load(tmp_path))[0].name == mistake


def test_drift_in_a_recording(lab, tmp_path):
    def schedule_on_rank_0_only(rank, step, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.9 if rank == 0 else 1

    lab.call(loop(tmp_path, steps=10, after_step=schedule_on_rank_0_only))
    assert dplab.diagnose(dplab.load(tmp_path))[0].name == "drift"


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2}, {"strategy": "zero1"}, {"strategy": "bucketed"}], ids=str)
def test_a_healthy_run_gets_no_finding(lab, settings):
    diagnosis = dplab.diagnose(lab.run(steady(), steps=8, **settings))
    assert diagnosis == []
    assert "No finding" in repr(diagnosis)


def test_find_unused_parameters_is_not_blamed_where_it_is_needed(lab):
    def spare():
        module = nn.Identity()
        module.weight = nn.Parameter(torch.ones(1))
        return module

    assert dplab.diagnose(lab.run(steady(spare), steps=3, find_unused_parameters=True)) == []


def test_the_loops_own_collectives_are_not_blamed_on_the_link(lab, tmp_path):
    def log_metrics(rank, step, optimizer):
        for _ in range(100):
            torch.distributed.all_reduce(torch.ones(1))

    lab.call(loop(tmp_path, workload=models.small(), after_step=log_metrics))
    names = [finding.name for finding in dplab.diagnose(dplab.load(tmp_path))]
    assert "extra_collectives" in names and "slow_link" not in names


def test_a_compiled_run_is_only_offered_caps_that_compile_allows(gpt_run):
    compiled = msgspec.structs.replace(gpt_run.facts, settings=gpt_run.settings.changed(compile=True))
    assert "bucket_cap_mb=0" not in repr(dplab.diagnose(dplab.Timeline(compiled, gpt_run.tables)))
    with pytest.raises(ValueError, match="was compiled"):
        dplab.predict(dplab.Timeline(compiled, gpt_run.tables), strategy="naive")


def test_ddps_provisional_buckets_are_not_the_loops_own_collectives(lab):
    run = lab.run(steady(), warmup=0, steps=2, link=link(0.015))
    assert "extra_collectives" not in [finding.name for finding in dplab.diagnose(run)]
