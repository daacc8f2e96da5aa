"""Few steps are traced, and the step time comes from the others."""

import contextlib
import time

import numpy as np
import pytest
import torch
from support import models, page, timelines
from support.loops import loop
from support.processes import eventually

import dplab
from dplab.tracing.sampling import Sampling, tracing_cost_ms


def traced_steps(count, every=None, collectives=0):
    sampling = Sampling(16, every)
    sampling.collectives = collectives
    return [step for step in range(count) if sampling.is_traced(step)]


@pytest.mark.parametrize("collectives", [1, 4, 24, 200, 2000])
def test_a_long_recording_pays_little_at_any_number_of_buckets(collectives):
    steps = traced_steps(200_000, collectives=collectives)
    assert steps[:16] == list(range(16))
    assert sum(step >= 100_000 for step in steps) * tracing_cost_ms(collectives) / 100_000 < 0.025
    assert set(steps) <= set(traced_steps(200_000, collectives=1))


def test_traced_steps_keep_pace_with_no_period():
    steps = np.array(traced_steps(10_000, every=10)[16:])
    assert len(steps) == pytest.approx(1000, abs=3)
    assert np.bincount(steps % 10).min() > 60
    assert traced_steps(100, every=1) == list(range(100))


def slow_when_traced(model, batch):
    """As if tracing cost 30 ms."""
    time.sleep(0.005 + 0.03 * ("BackendSelect" in torch._C._dispatch_dump("c10d::allreduce_")))
    return models.mse(model, batch)


def test_a_recordings_step_time_is_that_of_its_untraced_steps(lab, tmp_path):
    lab.call(loop(tmp_path, workload=models.small(loss=slow_when_traced), steps=70))
    run = dplab.load(tmp_path)
    assert run.step_numbers == list(range(70)) and 20 < run.traced.sum() < 30
    assert run.summary()["step_ms"] == np.median(run.step_ms[~run.traced]) < 25
    assert run.summary()["comm_ms"] > 0 and not run.summary().drop(["tokens_per_s", "mfu"]).isna().any()
    assert run.steps.groupby("traced")["comm_ms"].count().to_dict() == {False: 0, True: 2 * run.traced.sum()}
    assert "longer than the untraced median" in dplab.gantt(run).layout.annotations[0].text
    untraced = dplab.gantt(run, step=int(np.flatnonzero(~run.traced)[0])).layout.annotations[0].text
    assert "not traced" in untraced and "overlap" not in untraced
    assert not run.stalls[run.traced].all()
    assert dplab.predict(run).summary()["step_ms"] == pytest.approx(run.summary()["step_ms"], rel=0.3)


def test_a_rank_that_straggles_in_untraced_steps_is_still_found(lab, tmp_path):
    lab.call(loop(tmp_path, steps=100, after_step=lambda rank, step, _: time.sleep(0.02 * rank * (step > 16))))
    run = dplab.load(tmp_path)
    assert dplab.diagnose(run)[0].title == "Rank 1 straggles in data"
    # Rank 0 waits for it in forward, at the broadcast of buffers, which only a traced step shows.
    assert run.steps.query("rank == 0 and step > 20")["forward_ms"].max() < 15
    assert np.median(run.lateness_ms[20:], axis=0) == pytest.approx([0, 20], abs=5)


def test_lab_run_has_every_steps_spans_and_the_untraced_step_time(lab):
    run = lab.run(models.small(loss=slow_when_traced), steps=6)
    assert run.traced.all() and len(run.spans.query("kind == 'all_reduce'")) == 2 * 6
    assert len(run.untraced_ms) == 6 and run.summary()["step_ms"] < 25 < run.step_ms.min()
    assert run.summary()["samples_per_s"] == pytest.approx(16e3 / run.summary()["step_ms"], rel=0.02)
    assert lab.run(models.small(loss=slow_when_traced), steps=6, trace_every=1).summary()["step_ms"] > 35


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero3", "parameter-server", "deepspeed-2", "deepspeed-3"])
def test_the_untraced_steps_leave_weights_and_buffers_alone(lab, strategy):
    weights = []
    for trace_every in (None, 1):
        run = lab.run(models.with_batch_norm(), steps=3, strategy=strategy, trace_every=trace_every)
        assert len(run.untraced_ms) == (0 if trace_every else 3)
        weights.append([lab.state_dict(rank) for rank in (0, 1)])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_long_step_is_not_run_twice_and_data_that_runs_out_is_no_error(lab):
    slow = models.small(data=lambda rank, index: (time.sleep(0.2), models.regression_batch(rank, index))[1])
    assert len(lab.run(slow, steps=2).untraced_ms) == 0
    batches = [models.regression_batch(0, index) for index in range(5)]
    run = lab.run(models.small(data=lambda rank, index: batches.pop()), steps=3)
    assert (len(run.step_numbers), len(run.untraced_ms)) == (3, 0)


def test_the_tuners_verdict_and_the_dashboards_step_time_are_untraced(lab):
    workload = models.small(loss=slow_when_traced)
    assert lab.tune(workload, rounds=4, budget_s=50, candidates=[{"bucket_cap_mb": 1}]).table["measured_ms"].max() < 25
    with contextlib.closing(dplab.dashboard(lab, workload)) as board:
        run = board.wait(30)
        assert run.summary()["step_ms"] < 25 and run.traced.mean() < 0.5
        eventually(lambda: "longer than the untraced" in page.heading(page.content(board)))
        assert page.bars(page.content(board), "transfer") == 2


def test_data_that_is_cached_the_second_time_does_not_shorten_the_step(lab):
    cache = {}

    def data(rank, index):
        if index not in cache:
            time.sleep(0.03)
        return cache.setdefault(index, models.regression_batch(rank, index))

    assert lab.run(models.small(data=data), steps=6).summary()["step_ms"] > 30


def test_a_failure_of_the_second_pass_keeps_the_run(lab):
    left = list(range(5))
    run = lab.run(models.small(loss=lambda model, batch: (left.pop(), models.mse(model, batch))[1]), steps=3)
    assert len(run.losses) == 3 and any("trace_every=1" in note for note in run.notes)


def test_the_first_steps_do_not_outweigh_the_rest_and_a_stall_keeps_its_phase(lab, tmp_path):
    def after_step(rank, step, _):
        time.sleep(0.03 * (step < 40) + 0.1 * (step % 25 == 24))
        torch.distributed.all_reduce(torch.ones(1), async_op=True).wait()

    lab.call(loop(tmp_path, steps=300, after_step=after_step))
    run = dplab.load(tmp_path)
    assert run.step_ms[run.typical_step] < 30 and dplab.predict(run).summary()["data_ms"] < 5
    assert "Some steps stall in data" in [finding.title for finding in dplab.diagnose(run)]


def test_a_run_with_no_traced_step_gives_no_overlap_and_still_its_straggler():
    run = timelines.cluster(4, 10, lambda rank, step: 50 * (rank == 2))
    run.tables.steps["traced"] = False
    assert run.summary().isna()["overlap"] and "not seen" in run.headline
    assert dplab.diagnose(run)[0].rank == 2 and "not checked" in repr(dplab.diagnose(run))
    assert "not traced" in dplab.gantt(run).layout.annotations[0].text
