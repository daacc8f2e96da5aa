"""Recording users' own loops."""

import os
import resource
import signal
import time

import pytest
import torch
from support import hosts, models
from support.loops import loop
from support.processes import eventually
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook

import dplab
from dplab.timeline.tables import COLLECTIVES


def collectives(run):
    spans = run.spans[run.spans["kind"].isin(COLLECTIVES)].query(f"rank == 0 and step == {run.step_numbers[-1]}")
    return sorted(zip(spans["kind"], spans["name"], spans["nbytes"], strict=True))


@pytest.mark.parametrize(
    ("habits", "settings"),
    [
        ({}, {}),
        ({"accumulate": 3, "bucket_cap_mb": 0.001}, {"accumulate": 3, "bucket_cap_mb": 0.001}),
        ({"accumulate": 4, "no_sync": False}, {"accumulate": 4, "no_sync": False}),
        ({"lazy_bucket_allocation": True, "batched_grad_copy": True}, {}),
        ({"scaler": True, "find_unused_parameters": True}, {"find_unused_parameters": True}),
        ({"hook": allreduce_hook, "bucket_cap_mb": 0.001}, {"bucket_cap_mb": 0.001}),
        ({"hook": fp16_compress_hook}, {"gradient_dtype": "fp16"}),
        ({"wrap": "compile"}, {}),
        ({"wrap": "fsdp", "workload": models.small()}, {"strategy": "zero3"}),
    ],
    ids=lambda own: ",".join(own),
)
def test_it_sees_what_the_lab_sees_and_changes_nothing(lab, tmp_path, habits, settings):
    torch.testing.assert_close(lab.call(loop(tmp_path, **habits)), lab.call(loop(None, **habits)), rtol=0, atol=0)
    run, own = dplab.load(tmp_path), lab.run(habits.get("workload") or models.with_batch_norm(), steps=1, **settings)
    assert run.step_numbers == list(range(8))
    assert run.settings.describe() == own.settings.describe()
    assert collectives(run) == collectives(own)
    assert run.summary()["samples_per_s"] > 0 and not run.summary().drop(["tokens_per_s", "mfu"]).isna().any()
    if run.settings.strategy == "ddp":
        assert list(map(set, run.facts.buckets)) == list(map(set, own.facts.buckets))
        assert len(dplab.predict(run, bucket_cap_mb=0).buckets) == len(run.facts.parameters)


def test_evaluation_belongs_to_no_step(lab, tmp_path):
    lab.call(loop(tmp_path, evaluate=True))
    run = dplab.load(tmp_path)
    assert len(run.step_numbers) == 8
    assert run.summary()["step_ms"] < 80


def test_a_step_that_the_scaler_skips_is_still_a_step(lab, tmp_path):
    def data(rank, index):
        inputs, targets = models.regression_batch(rank, index)
        return inputs, targets * (torch.inf if index == 3 else 1)

    lab.call(loop(tmp_path, scaler=True, workload=models.small(data=data)))
    run = dplab.load(tmp_path)
    assert (len(run.step_numbers), run.settings.accumulate) == (8, 1)


def test_an_earlier_recording_is_kept(lab, tmp_path):
    lab.call(loop(tmp_path, steps=3))
    first = min(tmp_path.iterdir())
    lab.call(loop(tmp_path, steps=5))
    newest = dplab.load(tmp_path)
    assert (len(dplab.load(first).step_numbers), len(newest.step_numbers)) == (3, 5)
    assert any("newest of 2" in note for note in newest.notes)


def test_a_full_disk_or_a_bad_folder_never_stops_training(lab, tmp_path, capsys):
    def on_a_small_disk(rank, device):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
        try:
            return loop(tmp_path, steps=20)(rank, device)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    lab.supervisor.replace_pool()  # with a store that is still smaller than the limit
    expected = lab.call(loop(None, steps=20))
    torch.testing.assert_close(lab.call(on_a_small_disk), expected, rtol=0, atol=0)
    assert 1 < len(dplab.load(tmp_path).step_numbers) < 20
    torch.testing.assert_close(lab.call(loop("/dev/null/x", steps=20)), expected, rtol=0, atol=0)
    assert capsys.readouterr().out.count("training goes on") == 4


def test_a_killed_job_keeps_its_steps_and_a_dashboard_follows(lab, tmp_path):
    board = dplab.dashboard(tmp_path / "later")

    def die(rank, step, optimizer):
        if step == 5:
            time.sleep(1)  # for the writer's thread
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(dplab.WorkerError):
        lab.call(loop(tmp_path / "later", after_step=die))
    run = board.wait(6)
    assert run.step_numbers == list(range(6))
    assert any("killed" in note for note in run.notes)
    lab.call(loop(tmp_path / "later", steps=9, bucket_cap_mb=0))
    eventually(lambda: "cap 0 MiB" in board.figure.layout.annotations[0].text)
    board.close()


def test_a_model_that_is_not_wrapped_is_refused(tmp_path):
    with pytest.raises(TypeError, match="DistributedDataParallel"), dplab.record(models.layers(), None, tmp_path):
        pass


@pytest.mark.namespaces
@pytest.mark.parametrize("example", ["plain_loop.py", "with_accelerate.py"])
def test_the_examples_under_torchrun(example, tmp_path, request, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hosts.torchrun(request.config.rootpath / "docs" / "examples" / example, cwd=tmp_path)
    run = dplab.load(tmp_path / "runs" / "mine")
    assert (run.world_size, run.settings.accumulate, run.settings.grad_syncs_per_step) == (2, 2, 1)
    assert len(run.step_numbers) == 16
    assert not [finding for finding in dplab.diagnose(run) if finding.spoils_training]


@pytest.mark.namespaces
def test_two_hosts_with_different_clocks(tmp_path):
    (tmp_path / "job.py").write_text("""
import time
from support import models

def data(rank, index):
    time.sleep(0.15 * rank)
    return models.regression_batch(rank, index)

late = models.small(data=data)
""")
    arguments = ["run", "job.py:late", "--device", "cpu", "--out", "out", "--steps", "8", "--bucket-cap-mb", "0.001"]
    assert "aligned to within" in hosts.torchrun_on_two_hosts("-m", "dplab", *arguments, cwd=tmp_path)
    run = dplab.load(tmp_path / "out")
    assert 0 < run.facts.clock_error_ms < 30
    assert run.steps.groupby("step")["end_ms"].agg(lambda ends: ends.max() - ends.min()).median() < 30
    waits = run.steps.groupby("rank")["peer_wait_ms"].median()
    assert waits[0] > 110 > 3 * waits[1]
    assert dplab.diagnose(run)[0].title == "Rank 1 straggles in data"
