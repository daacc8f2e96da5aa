"""A script does the same with the tracer as without."""

import importlib
import threading

import pytest
import torch
import torch.distributed as dist
from support import bare, models
from support.loops import loop
from support.random_loops import random_loop
from torch.nn.parallel import DistributedDataParallel

import dplab
from dplab.recording.writer import RankWriter
from dplab.tracing.collectives import calls, timers


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_do_the_same_bare_and_traced(lab3, tmp_path, seed, capsys):
    for bare_result, traced in zip(*(lab3.call(random_loop(seed, own)) for own in (None, tmp_path)), strict=True):
        assert traced[0] == bare_result[0]
        torch.testing.assert_close(traced[1], bare_result[1], rtol=0, atol=0)
    assert "training goes on" not in capsys.readouterr().out
    run = dplab.load(tmp_path)
    assert len(run.step_numbers) >= 22 and run.summary()["comm_ms"] > 0


def test_the_python_reducer(lab, tmp_path):
    def train(folder):
        def run(rank, device):
            with importlib.import_module("torch._dynamo.config").patch(
                optimize_ddp="python_reducer", compiled_autograd=True
            ):
                torch.compiler.reset()
                return loop(folder, workload=models.small(), wrap="compile", steps=4)(rank, device)

        return run

    torch.testing.assert_close(lab.call(train(tmp_path)), lab.call(train(None)), rtol=0, atol=0)
    assert dplab.load(tmp_path).spans.query("kind == 'all_reduce' and step == 3 and rank == 0")["nbytes"].sum() == 4352


def test_a_compiled_step_is_not_compiled_again_for_a_traced_one(lab, tmp_path):
    def count(folder):
        def run(rank, device):
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            loop(folder, wrap="compile", steps=40)(rank, device)
            return torch._dynamo.utils.counters["stats"]["unique_graphs"]

        return run

    assert lab.call(count(tmp_path)) == lab.call(count(None))


def test_another_tools_patches_are_kept_and_recordings_nest(lab, tmp_path):
    def train(rank, device):
        seen, original = [], vars(dist.ProcessGroup)["barrier"]

        def patch(name):
            inner = dist.ProcessGroup.barrier
            dist.ProcessGroup.barrier = lambda *given, **named: (seen.append(name), inner(*given, **named))[1]

        model, step, optimizer = bare.trainer(models.small(), rank, device)
        untouched = dict(vars(DistributedDataParallel)), torch.autograd.backward, vars(dist.Work)["wait"]
        patch("earlier")
        with dplab.record(model, optimizer, tmp_path / "outer"):
            with dplab.record(model, optimizer, tmp_path / "inner"):
                patch("later")
                for _ in range(3):
                    dist.barrier(), step()
            dist.barrier(), step()
        seen.clear()
        dist.barrier()
        dist.ProcessGroup.barrier = original
        after = dict(vars(DistributedDataParallel)), torch.autograd.backward, vars(dist.Work)["wait"]
        return seen, after == untouched, "BackendSelect" in torch._C._dispatch_dump("c10d::allreduce_")

    assert lab.call(train)[0] == (["later", "earlier"], True, False)
    for name, steps in (("outer", 4), ("inner", 3)):
        kinds = dplab.load(tmp_path / name).spans.query("rank == 0")["kind"].value_counts()
        assert (kinds["barrier"], kinds["all_reduce"]) == (steps, steps)


@pytest.mark.parametrize(
    ("owner", "name"), [(calls, "purpose_of"), (timers.GlooTimer, "watch"), (RankWriter, "write"), (calls, "whole_of")]
)
def test_a_fault_of_ours_ends_only_the_recording(lab, tmp_path, capsys, owner, name):
    def train(rank, device):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *_: 1 / 0)
            return loop(tmp_path)(rank, device)

    torch.testing.assert_close(lab.call(train), lab.call(loop(None)), rtol=0, atol=0)
    assert capsys.readouterr().out.count("training goes on: ZeroDivisionError") == 2


def test_the_training_thread_writes_nothing_while_it_trains(lab, tmp_path):
    def train(rank, device):
        threads, write = [], RankWriter.write
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                RankWriter, "write", lambda *given: (threads.append(threading.current_thread().name), write(*given))
            )
            loop(tmp_path, steps=30)(rank, device)
        return threads

    *during, last = lab.call(train)[0]
    assert (set(during), last) == ({"dplab-writer"}, "MainThread")


def test_ranks_that_join_early_keep_the_same_count_of_steps(lab, tmp_path):
    # Adam's state would really drift: a rank that has joined skips its updates.
    stateless = models.small(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01))

    def train(rank, device):
        model, step, optimizer = bare.trainer(stateless, rank, device)
        with dplab.record(model, optimizer, tmp_path, trace_every=1):
            for _ in range(4):
                with model.join():
                    for _ in range(10 + 2 * rank):
                        step()

    lab.call(train)
    run = dplab.load(tmp_path)
    assert run.step_numbers == [step for step in range(48) if step % 12 < 10]
    assert "drift" not in [finding.name for finding in dplab.diagnose(run)]


def test_a_process_group_written_in_python(lab, tmp_path):
    def train(rank, device):
        class Mine(dist.ProcessGroup):
            pass

        group, values = Mine(rank, 2), torch.ones(1)
        group._set_group_name("mine")
        group._register_backend(device, dist.ProcessGroup.BackendType.GLOO, dist.new_group()._get_backend(device))
        model, step, optimizer = bare.trainer(models.small(), rank, device)
        with dplab.record(model, optimizer, tmp_path):
            group.allreduce([values]).wait()
            step()
        return values.item()

    assert lab.call(train) == [2, 2]
