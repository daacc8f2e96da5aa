"""Each accident names the right rank, and leaves a lab that works: the next test uses the same one."""

import gc
import os
import signal

import psutil
import pytest
import torch
import torch.distributed as dist
from support import models
from support.faults import faulty
from support.processes import alive, eventually
from torch import nn

import dplab
from dplab.runtime.controller import pool


def fails(lab, workload, rank, *words, **settings):
    before = lab.pids
    with pytest.raises(dplab.WorkerError) as caught:
        lab.run(workload, **{"steps": 5, "bucket_cap_mb": 0, "timeout_s": 60} | settings)
    assert caught.value.rank == rank or rank is None
    for word in words:
        assert word in str(caught.value)
    assert "Connection" not in str(caught.value)
    if lab.pids != before:
        eventually(lambda: not alive(before))
    return caught.value


@pytest.mark.parametrize(
    ("accident", "place", "rank", "words"),
    [
        ("raise", "model factory", 1, ["ZeroDivisionError", "return 1 / 0"]),
        ("raise", "data", 0, ["ZeroDivisionError", "step 2"]),
        ("raise", "backward", 1, ["return 1 / 0", "after launching bucket"]),
        ("raise", "optimizer", 1, ["return 1 / 0"]),
        ("out of memory", "forward", 1, ["ran out of memory", "smaller batch"]),
        ("kill", "backward", 1, ["SIGKILL"]),
        ("crash", "forward", 0, ["SIGSEGV", "string_at"]),
        ("os._exit", "data", 1, ["exited with code 3"]),
    ],
)
def test_a_rank_fails(lab, accident, place, rank, words):
    error = fails(lab, faulty(accident, place, rank), rank, place, *words)
    if place != "model factory":
        assert error.timeline.step_numbers == lab.last.step_numbers == [0, 1]


@pytest.mark.parametrize(
    ("accident", "place", "rank", "words"),
    [
        ("hang", "backward", 1, ["Rank 1 is behind, in backward of step 2", "time.sleep(3600)"]),
        ("hang with the GIL", "data", 0, ["Rank 0 is behind, in data of step 2", "pause()"]),
        ("stop", "optimizer", 1, ["Rank 1 is stopped", "SIGSTOP)"]),
    ],
)
def test_a_rank_hangs(lab, accident, place, rank, words):
    fails(lab, faulty(accident, place, rank), rank, "No progress for 2 s", *words, timeout_s=2)


def test_a_death_under_an_emulated_link(lab):
    fails(lab, faulty("kill", "backward", 0), 0, "SIGKILL", link=dplab.Link(gbps=1))


def test_a_slow_link_is_no_hang(lab):
    run = lab.run(models.small(), steps=1, link=dplab.Link(gbps=1.2e-5), timeout_s=2)
    assert run.summary()["step_ms"] > 2500


def test_a_rank_runs_out_of_data(lab):
    batches = [[models.regression_batch(0, 0)] * count for count in (5, 4)]
    fails(lab, models.small(data=lambda rank, index: batches[rank][index]), 1, "data of step 2", "ran out of data")


def test_a_rank_skips_backward(lab):
    def loss(model, batch):
        value = models.mse(model, batch)
        return torch.zeros((), requires_grad=True) if dist.get_rank() else value

    fails(lab, models.small(loss=loss), 1, "skipped its backward")


def test_a_parameter_gets_no_gradient(lab):
    def model():
        net = models.layers()
        net.spare = nn.Parameter(torch.ones(3))
        return net

    fails(lab, models.small(model=model), None, "spare", "find_unused_parameters=True")
    assert lab.run(models.small(model=model), steps=1, find_unused_parameters=True).losses


def test_ranks_build_different_models(lab3):
    workload = models.small(model=lambda: nn.Linear(16, 17 if dist.get_rank() == 0 else 16))
    fails(lab3, workload, 0, "weight is float32[17, 16] on rank 0 and float32[16, 16] on rank 1")


def test_a_loss_that_is_no_scalar_is_a_value_error(lab):
    error = fails(lab, models.small(loss=lambda model, batch: model(batch[0])), None, "[8, 16]", ".mean()")
    assert isinstance(error, ValueError)
    with pytest.raises(ValueError, match="no model"):
        lab.state_dict()


def test_a_rank_that_died_while_idle_is_replaced(lab, capsys):
    os.kill(victim := lab.pids[0], signal.SIGKILL)
    eventually(lambda: not alive([victim]))
    eventually(lab.supervisor.pool.dead)
    assert lab.run(models.small(), steps=1).losses
    assert "ended while idle" in capsys.readouterr().out


def test_nothing_listens_beyond_loopback(lab):
    lab.run(models.small(), steps=1)
    addresses = {c.laddr.ip for pid in lab.pids for c in psutil.Process(pid).net_connections()}
    assert addresses == {"127.0.0.1"}


def test_a_dropped_lab_leaves_nothing_and_a_launchers_variables_do_no_harm(lab, monkeypatch, tmp_path):
    for name, value in {"MASTER_PORT": "1", "RANK": "5", "WORLD_SIZE": "9", "TMPDIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    lab.run(models.small(), steps=1)
    descriptors = psutil.Process().num_fds()
    second = dplab.Lab(2, "cpu")
    assert second.run(models.small(), steps=2).losses == lab.run(models.small(), steps=2).losses
    pids = second.pids
    del second
    gc.collect()
    assert not alive(pids)
    eventually(lambda: psutil.Process().num_fds() <= descriptors)
    assert not [path for path in tmp_path.rglob("*") if not path.name.startswith("torchinductor")]  # torch's cache


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_first_all_reduce_that_hangs_fails_the_lab_with_the_usual_causes(device, tmp_path, monkeypatch):
    hang = "import time, torch.distributed\ntorch.distributed.all_reduce = lambda *_: time.sleep(600)"
    (tmp_path / "sitecustomize.py").write_text(hang)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pool, "SLOWEST_CONNECTION_S", 3.0)
    with pytest.raises(dplab.WorkerError, match=r"while connecting.*NCCL_P2P_DISABLE.*/dev/shm"):
        dplab.Lab(2, device)
