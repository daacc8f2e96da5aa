"""Every collective on every group, held to torch.profiler."""

import math
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from support import bare, models
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import dplab
from dplab.timeline.tables import COLLECTIVES

# The profiler's operator, its kind, and which of its inputs is the whole tensor.
OPERATORS = {
    "c10d::allreduce_": ("all_reduce", 0),
    "c10d::broadcast_": ("broadcast", 0),
    "c10d::_allgather_base_": ("all_gather", 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1),
}


def wrapped(kind):
    torch.manual_seed(0)
    module = models.layers(4)
    if kind == "ddp":
        return DistributedDataParallel(module, bucket_cap_mb=0.002)
    mesh = init_device_mesh(
        "cpu", (4,) if kind == "fsdp" else (2, 2), mesh_dim_names=("a", "b")[: 1 + (kind != "fsdp")]
    )
    if kind == "tensor parallel":
        parallelize_module(module, mesh["b"], {"2": ColwiseParallel(), "4": RowwiseParallel()})
        mesh = mesh["a"]
    for layer in module[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(module, mesh=mesh)


def training(kind, folder, steps, around_last=None, sleeper=None):
    def train(rank, device):
        model = wrapped(kind)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)

        def step(index):
            time.sleep(0.15 * (rank == sleeper))
            models.mse(
                model, models.regression_batch(rank // 2 if kind == "tensor parallel" else rank, index)
            ).backward()
            optimizer.step()
            optimizer.zero_grad()

        with dplab.record(model, optimizer, folder):
            for index in range(steps):
                step(index)
        return around_last and around_last(lambda: step(steps))

    return train


def profiled(step):
    """The profiler's collectives, with the groups that a dispatch mode saw: on gloo its trace has none."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = sorted(
        (own for own in profile.events() if own.name.startswith("c10d::")), key=lambda own: own.time_range.start
    )
    groups = []

    class Groups(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if any(issubclass(own, dist.tensor.DTensor) for own in types):
                return NotImplemented
            if operator.namespace == "c10d":
                group = dist.ProcessGroup.unbox(next(own for own in arguments if isinstance(own, torch.ScriptObject)))
                groups.append(tuple(dist.get_process_group_ranks(group)))
            elif operator.namespace == "_c10d_functional" and isinstance(arguments[-1], str):
                groups.append(
                    tuple(dist.get_process_group_ranks(dist.distributed_c10d._resolve_process_group(arguments[-1])))
                )
            return operator(*arguments, **keywords or {})

    with Groups():
        step()
    found = Counter()
    for event, group in zip(events, groups, strict=True):
        kind, whole = OPERATORS[event.name]
        shape = event.structured_input_shapes[whole]
        found[kind, 4 * math.prod(shape[0] if isinstance(shape[0], list) else shape), group] += 1
    return found


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hsdp", "tensor parallel"])
def test_counts_bytes_and_groups_equal_the_profilers(lab4, tmp_path, kind):
    expected = lab4.call(training(kind, tmp_path, 4, profiled))
    run = dplab.load(tmp_path)
    spans = run.spans[run.spans["kind"].isin(COLLECTIVES)].query("step == 3")
    for rank, own in spans.groupby("rank"):
        assert Counter(zip(own["kind"], own["nbytes"], own["group"], strict=True)) == expected[rank]
    assert set(spans["dtype"]) == {"float32"}
    shares = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
    sent = sum(n * size * shares[own] * (len(ranks) - 1) / len(ranks) for (own, size, ranks), n in expected[0].items())
    assert run.steps.query("step == 3 and rank == 0")["sent_bytes"].item() == sent
    purposes = {"gradients", *["weights"] * (kind != "ddp"), *["own"] * (kind == "tensor parallel")}
    assert set(spans["purpose"]) == purposes
    assert not [finding for finding in dplab.diagnose(run) if finding.spoils_training]


def test_a_straggler_under_hsdp_and_a_lane_for_each_group(lab4, tmp_path):
    lab4.call(training("hsdp", tmp_path, 6, sleeper=3))
    run = dplab.load(tmp_path)
    assert dplab.diagnose(run)[0].title == "Rank 3 straggles in data"
    waits = run.steps.groupby("rank")["peer_wait_ms"].median()
    assert min(waits[:3]) > 100 > waits[3]
    labels = "".join(dplab.gantt(run).layout.yaxis.ticktext)
    assert all(f"comm: {ranks}" in labels for ranks in ("0, 1", "2, 3", "0, 2", "1, 3"))


def recorded(lab, folder, before_step, steps=6, **options):
    def train(rank, device):
        model, step, optimizer = bare.trainer(models.small(), rank, device)
        with dplab.record(model, optimizer, folder, **options):
            for index in range(steps):
                before_step(rank, index)
                step()

    lab.call(train)
    return dplab.load(folder)


def test_a_barrier_does_not_spread_one_ranks_slow_loader_to_all(lab, tmp_path):
    run = recorded(lab, tmp_path, lambda rank, _: (time.sleep(0.12 * rank), dist.barrier()))
    assert [finding.title for finding in dplab.diagnose(run)] == ["Rank 1 straggles in data"]
    assert run.steps.query("rank == 0")["peer_wait_ms"].median() > 100


def test_sends_and_receives_are_matched_by_their_two_ranks(lab3, tmp_path):
    def exchange(rank, _):
        if rank == 0:
            dist.send(torch.ones(4), 1)
            time.sleep(0.1)
            dist.send(torch.ones(8, dtype=torch.float16), 2)
        else:
            dist.recv(torch.ones(4) if rank == 1 else torch.ones(8, dtype=torch.float16), 0)
        dist.all_gather_object([None] * 3, rank)

    run = recorded(lab3, tmp_path, exchange)
    spans = run.spans.query("step == 4 and kind in ('send', 'recv')")
    assert sorted(zip(spans["rank"], spans["peer"], spans["dtype"], strict=True)) == [
        (0, 1, "float32"), (0, 2, "float16"), (1, 0, "float32"), (2, 0, "float16")
    ]  # fmt: skip
    assert (
        run.steps.query("rank == 2")["transfer_ms"].median()
        < 50
        < run.steps.query("rank == 2")["peer_wait_ms"].median()
    )
    assert list(run.spans.query("step == 4 and rank == 0 and kind == 'all_gather'")["dtype"]) == ["int64", "uint8"]


def test_a_call_that_blocks_the_host_is_timed_in_a_step_that_is_not_traced(lab, tmp_path):
    run = recorded(
        lab,
        tmp_path,
        lambda rank, step: (time.sleep(0.2 * (rank == 0 and step > 19)), dist.barrier()),
        24,
        trace_every=1000,
    )
    assert not run.traced[20:].any()
    late = run.steps.query("step >= 20").groupby("rank")["data_ms"].median()
    assert late[1] < 50 and late[0] > 190
    assert (
        list(run.spans.query("step == 22 and order != -1 or step == 22 and kind == 'barrier'")["kind"])
        == ["barrier"] * 2
    )
