"""The simulator's logic, on cases with a known answer. Its accuracy is measured in benchmarks/."""

import random
import time

import msgspec
import psutil
import pytest
import torch
from support import models
from support.timelines import one_rank

import dplab
from dplab import workloads
from dplab.costs.link import Contention
from dplab.timeline.significance import paired_gain, student_t
from dplab.timeline.tables import COLLECTIVES
from dplab.view.charts.style import in_page_ink

MB = 10**6
FREE = Contention(launch_ms=0)


def link(ms_per_mb, contention=FREE):
    """On two ranks."""
    return dplab.Link(gbps=8 / ms_per_mb, contention=contention)


def step_ms(run, **changes):
    return dplab.predict(run, **{"world_size": 2} | changes).summary()["step_ms"]


@pytest.mark.parametrize(
    ("ms_per_mb", "cap", "expected"),
    [(5, 100, 160 + 50), (5, 0, 160 + 5), (20, 0, 50 + 10 + 200 + 10), (5, 4, 160 + 25)],
)
def test_a_plain_queue(ms_per_mb, cap, expected):
    assert step_ms(one_rank([MB] * 10), link=link(ms_per_mb), bucket_cap_mb=cap) == pytest.approx(expected)


def test_launches_and_overlap_cost_compute_time():
    run = one_rank([MB] * 10)
    assert step_ms(run, link=link(5, Contention(launch_ms=1)), bucket_cap_mb=0) == pytest.approx(165 + 9)
    slowing = Contention(launch_ms=0, lost_share=0.4)
    assert step_ms(run, link=link(5, slowing), bucket_cap_mb=0) == pytest.approx(165 + 9 * 2)


def test_how_the_calibrated_link_queues_says_nothing_about_another():
    calibrated, run = link(20, Contention(launch_ms=0, queued=((1, 2.0),))), one_rank([MB] * 10)
    run = dplab.Timeline(msgspec.structs.replace(run.facts, calibration=calibrated), run.tables)
    assert step_ms(run, bucket_cap_mb=0) == pytest.approx(70 + 20 + 9 * 40)
    assert step_ms(run, bucket_cap_mb=0, link=link(20, None)) == pytest.approx(70 + 10 * 20)


def test_accumulation_and_half_precision():
    run = one_rank([MB] * 10)
    assert step_ms(run, link=link(5), accumulate=4) == pytest.approx(4 * 150 + 50 + 10)
    assert step_ms(run, link=link(5), accumulate=4, no_sync=False) == pytest.approx(4 * 200 + 10)
    assert step_ms(run, link=link(5), gradient_dtype="bf16") == pytest.approx(160 + 25)


def test_a_prediction_is_labelled_and_gives_the_runs_own_buckets(gpt_run):
    same = dplab.predict(gpt_run)
    assert same.facts.buckets == gpt_run.facts.buckets
    assert same.source.startswith("predicted") and "measured" not in same.source


@pytest.mark.parametrize(
    "changes",
    [{"bucket_cap_mb": 0.001}, {"accumulate": 3}, {"accumulate": 2, "no_sync": False}, {"gradient_dtype": "bf16"}],
    ids=str,
)
def test_predicted_collectives_are_the_measured_ones(lab, changes):
    def collectives(run):
        spans = run.spans[run.spans["kind"].isin(COLLECTIVES) & (run.spans["rank"] == 0)].sort_values("order")
        return list(zip(spans["kind"], spans["nbytes"], strict=True))

    workload = models.with_batch_norm()
    base, changed = lab.run(workload, steps=1), lab.run(workload, steps=1, **changes)
    assert collectives(dplab.predict(base, **changes)) == collectives(changed)
    back = {name: getattr(base.settings, name) for name in changes}
    assert collectives(dplab.predict(changed, **back)) == collectives(base)


def test_the_step_waits_for_the_slowest_of_many(lab1):
    def jittery(rank, index):
        time.sleep(0.03 * random.Random(index).random())
        return models.regression_batch(rank, index)

    run = lab1.run(models.small(data=jittery), steps=20)
    instant = dplab.Link(gbps=1e6, contention=FREE)
    few, many = (dplab.predict(run, world_size=ranks, link=instant).summary() for ranks in (2, 1024))
    assert many["step_ms"] > few["step_ms"] + 10
    assert many["peer_wait_ms"] > few["peer_wait_ms"] > 0
    ticks = dplab.gantt(dplab.predict(run, world_size=1024, link=instant)).layout.yaxis.ticktext
    assert ticks[::2] == tuple(map(in_page_ink, ("<b>typical</b> compute", "<b>slowest</b> compute")))


@pytest.mark.parametrize("error", [0.25, 0.5, 0.95, 2, 4])
def test_a_wrong_calibration_is_not_taken_for_compute(error):
    run = dplab.predict(one_rank([MB] * 10), world_size=2, link=link(10))
    wrong = msgspec.structs.replace(run.facts, settings=run.settings.changed(link=None), calibration=link(10 * error))
    run = dplab.Timeline(wrong, run.tables)
    assert step_ms(run) == pytest.approx(260, abs=0.01)
    assert step_ms(run, world_size=1) == pytest.approx(160, abs=0.01)
    assert step_ms(run, link=link(7)) == pytest.approx(230, abs=0.01)
    assert step_ms(run, bucket_cap_mb=0) == pytest.approx(170, abs=5)


def test_a_calibrations_wait_for_a_core_is_not_taken_out_of_the_bandwidth():
    run = dplab.predict(one_rank([MB] * 10), world_size=2, link=link(3), bucket_cap_mb=0)
    late = link(3, Contention(launch_ms=0, slower_ms=15))
    run = dplab.Timeline(
        msgspec.structs.replace(run.facts, settings=run.settings.changed(link=None), calibration=late), run.tables
    )
    assert step_ms(run, bucket_cap_mb=100) == pytest.approx(160 + 30, abs=0.5)


def test_what_cannot_be_modelled_is_refused(gpt_run):
    with pytest.raises(ValueError, match=r"measure it with lab.run\(workload, powersgd_rank=2\)"):
        dplab.predict(gpt_run, powersgd_rank=2)
    with pytest.raises(ValueError, match="needs the model's shapes"):
        dplab.predict(one_rank([MB]), autocast="bf16")
    with pytest.raises(ValueError, match="at most 500,000 are drawn"):
        dplab.predict(one_rank([MB] * 5000), bucket_cap_mb=0, accumulate=1000, no_sync=False)
    with pytest.raises(ValueError, match="pass link="):
        dplab.predict(one_rank([MB]), world_size=8)
    with pytest.raises(ValueError, match="world_size=0"):
        dplab.predict(gpt_run, world_size=0)


def test_extrapolation_is_labelled():
    def notes(ranks):
        return " ".join(dplab.predict(one_rank([MB]), world_size=ranks, link="nvlink-a100").notes)

    assert "Extrapolated" in notes(64)
    assert "Extrapolated" not in notes(8)


def test_a_fitted_link_is_extrapolated_to_other_ranks(lab):
    assert "Extrapolated" in " ".join(dplab.predict(lab.run(models.wide(), steps=3), world_size=64).notes)


def test_scaling_changes_strategy_and_tells_like_links_apart():
    links = [dplab.Link(gbps=10, latency_us=latency) for latency in (5, 500)]
    assert len(dplab.scaling(one_rank([MB] * 4), links, strategy="zero3").data) == 4


def test_scaling_falls_with_ranks_and_with_a_slower_link():
    table = dplab.scaling_table(one_rank([25 * MB] * 10), bucket_cap_mb=25)
    efficiency = table.pivot(index="world_size", columns="link", values="efficiency")
    assert list(efficiency.index) == [2**power for power in range(11)]
    assert (efficiency.loc[1] == 1).all()
    assert all(efficiency[name].is_monotonic_decreasing for name in efficiency)
    assert efficiency["1 Gb Ethernet"][64] < 0.1 < 0.8 < efficiency["100 Gb Ethernet"][64]


def test_an_estimate_has_the_real_buckets_and_the_stated_time(lab):
    workload = models.tied(5000, 64)
    estimated = dplab.estimate(workload, step_ms=900)
    assert estimated.summary()["step_ms"] == pytest.approx(900)
    assert estimated.source.startswith("predicted")
    predicted = dplab.predict(estimated, world_size=2, link="pcie", bucket_cap_mb=0.01)
    assert predicted.facts.buckets == lab.run(workload, steps=1, bucket_cap_mb=0.01).facts.buckets
    with pytest.raises(ValueError, match="either step_ms"):
        dplab.estimate(workload)


def test_a_7b_model_is_estimated_without_weights():
    from transformers import LlamaConfig, LlamaForCausalLM

    llama = dplab.Workload(
        model=lambda: LlamaForCausalLM(LlamaConfig(use_cache=False)),
        data=lambda rank, index: dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 2048, dtype=torch.long)),
        loss=lambda model, batch: model(**batch).loss,
    )
    before = psutil.Process().memory_info().rss
    run = dplab.estimate(llama, tflops=400)
    assert psutil.Process().memory_info().rss - before < 2**29
    parameters = run.buckets["nbytes"].sum() / 4
    assert parameters == 6_738_415_616
    assert run.summary()["step_ms"] == pytest.approx(6 * parameters * 2048 / 400e9, rel=0.1)
    assert run.summary()["backward_ms"] > 2 * run.summary()["forward_ms"]


@pytest.mark.parametrize(("autocast", "tolerance"), [(None, 0.02), ("bf16", 0.05)])
def test_estimated_activations_are_the_measured_ones(lab1, autocast, tolerance):
    workload = workloads.create("gpt-tiny")
    estimated = dplab.estimate(workload, step_ms=100, autocast=autocast)
    measured = lab1.run(workload, steps=1, autocast=autocast)
    assert estimated.memory.loc[0].to_dict() == pytest.approx(measured.memory.loc[0].to_dict(), rel=tolerance)


def test_checkpointing_trades_estimated_memory_for_time():
    from transformers import LlamaConfig, LlamaForCausalLM

    def estimated(checkpointing):
        def model():
            llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, vocab_size=1000, use_cache=False))
            if checkpointing:
                llama.activation_checkpointing_enable()
            return llama

        batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 2048, dtype=torch.long))
        workload = dplab.Workload(model, lambda rank, index: batch, lambda model, batch: model(**batch).loss)
        return dplab.estimate(workload, tflops=400, autocast="bf16")

    plain, checkpointed = estimated(False), estimated(True)
    assert checkpointed.memory["activations"][0] < plain.memory["activations"][0] / 5
    assert 1.2 < checkpointed.summary()["step_ms"] / plain.summary()["step_ms"] < 4 / 3


def test_noise_alone_is_seldom_called_a_gain():
    noise = random.Random(0)

    def times():
        return [100 * noise.lognormvariate(0, 0.05) for _ in range(6)]

    def claims():
        default = times()
        return any(paired_gain(default, times(), 2).low > 0 for _ in range(2))

    assert sum(claims() for _ in range(2000)) / 2000 < 0.035
    assert [student_t(0.975, freedom) for freedom in (3, 5, 30)] == pytest.approx([3.182, 2.571, 2.042], rel=0.01)
