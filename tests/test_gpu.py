"""`pytest -m gpu`. But for the dashboard's, these need neither Plotly nor Jupyter."""

import contextlib
import os
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import bare, hosts, models, page
from support.processes import eventually
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import dplab
from dplab import workloads
from dplab.config.strategies import STRATEGIES
from dplab.costs.gpus import gpu_called
from dplab.tracing import torch_private

pytestmark = pytest.mark.gpu

PLACEMENTS = {
    "one rank, NCCL": {"world_size": 1},
    "two ranks, gloo": {"world_size": 2, "backend": "gloo"},
    "two ranks, NCCL": {"world_size": 2, "backend": "nccl"},  # by way of NCCL_HOSTID, on one GPU
    "every GPU": {},
}
SPIN_CYCLES = 40_000_000


@pytest.fixture(scope="module", params=PLACEMENTS)
def gpu_lab(request):
    if request.param == "every GPU" and torch.cuda.device_count() < 3:
        pytest.skip("the other placements already use every GPU")
    torch.zeros(1, device="cuda")  # CUDA in use in the kernel must not matter
    with dplab.Lab(device="cuda", **PLACEMENTS[request.param]) as lab:
        yield lab


def needs_own_gpu(lab):
    if lab.supervisor.hardware.shared_gpu or lab.backend != "nccl":
        pytest.skip("needs NCCL and a GPU for each rank")


def spinning(cycles=SPIN_CYCLES):
    def loss(model, batch):
        error = models.mse(model, batch)
        torch.cuda._sleep(cycles)
        return error

    return models.wide(loss=loss)


@pytest.mark.parametrize("link", [None, dplab.Link(gbps=1)], ids=str)
@pytest.mark.parametrize("cap", [None, 0.5])
def test_weights_equal_bare_ddps(gpu_lab, cap, link):
    workload = spinning()  # the host runs ahead, as it must for a missing wait to show
    gpu_lab.run(workload, steps=6, warmup=2, bucket_cap_mb=cap, link=link)
    expected = gpu_lab.call(lambda *seat: bare.weights(workload, *seat, 8, bucket_cap_mb=cap))[0]
    torch.testing.assert_close(gpu_lab.state_dict(), expected, rtol=0, atol=0)


def test_losses_and_buffers(gpu_lab):
    run = gpu_lab.run(models.tied(), steps=3, warmup=0, accumulate=2)
    assert run.losses == pytest.approx(models.train_alone(models.tied(), gpu_lab.world_size, 3, 2)[1], rel=1e-3)
    assert "broadcast" in set(gpu_lab.run(models.with_batch_norm(), autocast="fp16").spans["kind"])


def test_a_kernel_of_known_length(gpu_lab):
    needs_own_gpu(gpu_lab)

    def spin_ms(rank, device):
        times = []
        for _ in range(5):
            torch.cuda.synchronize()
            start = time.perf_counter()
            torch.cuda._sleep(SPIN_CYCLES)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e3)
        return statistics.median(times)

    short, long = (gpu_lab.run(spinning(n * SPIN_CYCLES)).summary() for n in (1, 2))
    assert long["forward_ms"] - short["forward_ms"] == pytest.approx(gpu_lab.call(spin_ms)[0], rel=0.05)
    assert long["backward_ms"] < short["forward_ms"] / 2


def test_spans_against_the_profilers_kernels(gpu_lab):
    if gpu_lab.backend != "nccl" or gpu_lab.world_size == 1:
        pytest.skip("needs NCCL kernels")

    def start(rank, device):
        torch.dplab_test_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        torch.dplab_test_profile.start()

    def all_reduce_kernels_ms(rank, device):
        torch.dplab_test_profile.stop()
        kernels = [e for e in torch.dplab_test_profile.events() if e.name.startswith("nccl") and "AllReduce" in e.name]
        return [e.time_range.elapsed_us() / 1e3 for e in sorted(kernels, key=lambda e: e.time_range.start)]

    gpu_lab.call(start)
    spans = gpu_lab.run("gpt2", steps=3, bucket_cap_mb=100, trace_every=1).spans.query(
        "rank == 0 and kind == 'all_reduce'"
    )
    kernels = gpu_lab.call(all_reduce_kernels_ms)[0][-len(spans) :]
    # A span also holds the kernel's wait for free SMs, which the profiler leaves out.
    ours = list(spans["end_ms"] - spans["start_ms"])
    assert all(span >= kernel * 0.999 - 0.02 for span, kernel in zip(ours, kernels, strict=True))
    assert sum(ours) == pytest.approx(sum(kernels), rel=0.1, abs=0.3 * len(ours))


def test_the_host_is_never_synchronised_in_a_step(gpu_lab):
    needs_own_gpu(gpu_lab)
    queued = []

    def loss(model, batch):
        # The event after the last step's long kernel is still ahead, unless something waited for the GPU.
        if len(queued) >= 4:
            assert not queued[-1].query(), "the host waited for the previous step"
        torch.cuda._sleep(5 * SPIN_CYCLES)
        queued.append(torch.cuda.Event())
        queued[-1].record()
        return models.mse(model, batch)

    assert len(gpu_lab.run(models.small(loss=loss), steps=6, trace_every=2).losses) == 6


def test_clocks_are_aligned_and_memory_is_the_allocators(gpu_lab):
    run = gpu_lab.run(spinning(), bucket_cap_mb=0.5)
    ready = run.spans.query("kind == 'queued'").groupby(["step", "order"])["start_ms"].max()
    ends = run.spans.query("kind == 'all_reduce'").groupby(["step", "order"])["end_ms"].min()
    assert (ends >= ready - 2 * run.facts.clock_error_ms - 0.01).all()
    assert 5 * run.buckets["nbytes"].sum() <= run.summary()["peak_bytes"] < 2**29


def test_the_emulated_link_and_calibration(gpu_lab):
    if gpu_lab.world_size == 1:
        pytest.skip("one rank has no link")
    link = dplab.Link(gbps=0.2)
    run = gpu_lab.run(models.wide(), bucket_cap_mb=25, link=link, steps=3)
    expected_ms = link.all_reduce_ms(run.buckets["nbytes"].sum(), gpu_lab.world_size)
    assert run.summary()["transfer_ms"] == pytest.approx(expected_ms, rel=0.05)
    assert run.summary()["step_ms"] > expected_ms
    curve = gpu_lab.calibrate().curve
    assert curve[-1][1] > curve[0][1] > 0


@pytest.mark.parametrize(
    "settings",
    [
        *({"strategy": name} for name in STRATEGIES),
        *({"strategy": "bucketed", "all_reduce": a} for a in ("ring", "tree")),
    ],
    ids=str,
)
def test_each_strategy_equals_one_process(gpu_lab, settings):
    if settings["strategy"].startswith("deepspeed") and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    if settings["strategy"] == "deepspeed-3" and gpu_lab.backend == "gloo":
        with pytest.raises(ValueError, match="wrong weights"):
            gpu_lab.run(models.tied(), **settings)
        return
    run = gpu_lab.run(models.tied(), steps=3, warmup=2, accumulate=2, max_grad_norm=0.05, **settings)
    expected, _ = models.train_alone(models.tied(), gpu_lab.world_size, 5, 2, 0.05)
    torch.testing.assert_close(gpu_lab.state_dict(), expected, rtol=1e-3, atol=1e-4)
    assert gpu_lab.world_size == 1 or run.summary()["exposed_ms"] > 0


@pytest.mark.parametrize(
    "settings",
    [{"gradient_dtype": "bf16"}, {"powersgd_rank": 4}, {"compile": True}, {"sync_batch_norm": True}],
    ids=str,
)
def test_hooks_compilation_and_synchronised_batch_norm(gpu_lab, settings):
    plain = gpu_lab.run(models.with_batch_norm(), steps=3, warmup=3).losses
    assert gpu_lab.run(models.with_batch_norm(), steps=3, warmup=3, **settings).losses == pytest.approx(plain, rel=0.05)


def test_a_recording_leaves_the_weights_alone(gpu_lab, tmp_path):
    def train(rank, device):
        model, step, optimizer = bare.trainer(spinning(), rank, device)
        with dplab.record(model, optimizer, tmp_path):
            for _ in range(6):
                step()
        return {name: tensor.cpu() for name, tensor in model.module.state_dict().items()}

    expected = gpu_lab.call(lambda *seat: bare.weights(spinning(), *seat, 6))[0]
    torch.testing.assert_close(gpu_lab.call(train)[0], expected, rtol=0, atol=0)
    numbers = dplab.load(tmp_path).summary()
    assert numbers["forward_ms"] > numbers["optimizer_ms"] > 0


def test_a_recording_agrees_with_the_profilers_trace_of_the_same_steps(gpu_lab, tmp_path):
    if gpu_lab.backend != "nccl" or gpu_lab.world_size == 1:
        pytest.skip("needs NCCL kernels")

    def train(rank, device):
        model, step, optimizer = bare.trainer(workloads.create("gpt-tiny", "cuda"), rank, device, bucket_cap_mb=2)
        for _ in range(3):
            step()
        saving = torch.profiler.tensorboard_trace_handler(str(tmp_path / "traces"), f"rank{rank}")
        with dplab.record(model, optimizer, tmp_path), torch.profiler.profile(on_trace_ready=saving):
            for _ in range(9):
                step()
            torch.cuda.synchronize()

    gpu_lab.call(train)
    recorded, traced = dplab.load(tmp_path), dplab.load(tmp_path / "traces")

    def lengths(run):
        spans = run.spans.assign(ms=run.spans["end_ms"] - run.spans["start_ms"])
        by_kind = spans.groupby(["kind", "rank", "step"])["ms"].sum().groupby(["kind", "rank"]).median()
        return [run.medians["step_ms"], *by_kind[["forward", "backward", "all_reduce"]]]

    # Not the exposed time: a trace also counts the gaps between backward's kernels, which events cannot see.
    assert lengths(recorded) == pytest.approx(lengths(traced), rel=0.02)


def test_estimated_activations_are_the_gpus(gpu_lab):
    for autocast in (None, "bf16"):
        estimated = dplab.estimate("gpt-tiny", step_ms=10, autocast=autocast).memory["activations"][0]
        measured = gpu_lab.run("gpt-tiny", steps=1, autocast=autocast).memory["activations"][0]
        assert estimated == pytest.approx(measured, rel=0.05)


def test_fsdps_wait_for_a_slow_link_is_exposed(gpu_lab):
    if gpu_lab.world_size == 1:
        pytest.skip("one rank has no link")
    assert gpu_lab.run(models.wide(), strategy="zero3", link=dplab.Link(gbps=0.2), steps=3).summary()["overlap"] < 0.3


def test_out_of_memory_leaves_a_working_lab(gpu_lab):
    with pytest.raises(dplab.WorkerError, match="ran out of memory"):
        gpu_lab.run(models.small(loss=lambda model, batch: torch.empty(2**40, device="cuda")))
    assert gpu_lab.run(models.small(), steps=1).losses


def test_a_dashboard_streams_through_a_change_of_cap(gpu_lab):
    pytest.importorskip("anywidget")
    pytest.importorskip("plotly")
    board = dplab.dashboard(gpu_lab, spinning(SPIN_CYCLES // 4))
    try:
        frames = page.record_frames(board)
        first = board.wait(10)
        board.slider.value = 0.5
        later = board.wait(10)
        eventually(lambda: sum("0.5 MiB" in (own := page.heading(f)) and "measured" in own for f in frames) >= 2)
    finally:
        board.close()
    assert (len(first.buckets), len(later.buckets)) == (2, 8)
    assert later.step_numbers[0] > first.step_numbers[-1]
    assert later.summary()["forward_ms"] == pytest.approx(first.summary()["forward_ms"], rel=0.3)
    for frame in filter(None, frames):
        assert ("8 buckets" in page.heading(frame)) == ("cap 0.5 MiB" in page.heading(frame))
        assert page.bars(frame, "forward") == gpu_lab.world_size or "predicted" in page.heading(frame)
    assert any("predicted" in page.heading(frame) for frame in frames)


def needs_nccl(lab, ranks=1):
    if lab.backend != "nccl" or lab.world_size < ranks:
        pytest.skip(f"needs {ranks} or more ranks over NCCL")


def sharded(device, **options):
    torch.manual_seed(0)
    module = models.layers(4, 384).to(device)
    for unit in (*module[::2], module):
        fully_shard(unit, **options)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)

    def step():
        models.mse(module, [own.to(device) for own in models.regression_batch(dist.get_rank(), 0, 384)]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return module, step, optimizer


def test_fsdp_with_cpu_offload_is_recorded(gpu_lab, tmp_path, capsys):
    needs_nccl(gpu_lab, 2)

    def train(rank, device):
        model, step, optimizer = sharded(device, offload_policy=CPUOffloadPolicy())
        with dplab.record(model, optimizer, tmp_path):
            for _ in range(4):
                step()

    gpu_lab.call(train)
    run = dplab.load(tmp_path)
    assert "training goes on" not in capsys.readouterr().out
    assert (run.facts.hardware.device, run.facts.hardware.backend, len(run.step_numbers)) == ("cuda", "nccl", 4)
    assert len(run.spans.query("kind == 'reduce_scatter' and step == 3 and rank == 0")) == 4


def test_fsdps_collectives_stay_on_their_own_streams(gpu_lab, tmp_path):
    needs_nccl(gpu_lab, 2)

    def train(rank, device):
        model, step, optimizer = sharded(device)

        def streams():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                step()
                torch.cuda.synchronize()
            kernels = [own for own in profile.events() if own.name.startswith("ncclDevKernel")]
            return sorted((own.name, own.device_resource_id) for own in kernels)

        step()
        without = streams()
        with dplab.record(model, optimizer, tmp_path):
            return without, streams()

    without, traced = gpu_lab.call(train)[0]
    assert traced == without and len({stream for _, stream in without}) == 2
    assert len(dplab.load(tmp_path).spans.query("rank == 0 and kind in ('all_gather', 'reduce_scatter')")) == len(
        traced
    )


@pytest.mark.parametrize("variable", ["", "TORCH_NCCL_BLOCKING_WAIT", "CUDA_DEVICE_MAX_CONNECTIONS"])
def test_ddp_on_a_nccl_group_of_its_own(gpu_lab, tmp_path, variable):
    """Under either default backend, the host stays ahead of the GPU, and a span is the kernel's own."""

    def train(rank, device):
        changes = {"NCCL_HOSTID": f"test-{rank}", "NCCL_IB_DISABLE": "1"} | ({variable: "1"} if variable else {})
        with mock.patch.dict(os.environ, changes):
            group = dist.new_group(backend="nccl")
            model, step, optimizer = bare.trainer(
                spinning(5 * SPIN_CYCLES), rank, device, process_group=group, bucket_cap_mb=1
            )
            torch_private.stop_logger_synchronising(model)
            step(), step()
            with dplab.record(model, optimizer, tmp_path):
                step(), step()
                torch.cuda.synchronize()
                step()
                is_ahead = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        dist.destroy_process_group(group)
        return is_ahead

    assert all(gpu_lab.call(train))
    run = dplab.load(tmp_path)
    if variable == "CUDA_DEVICE_MAX_CONNECTIONS":
        assert run.summary().isna()["overlap"] and any(variable in note for note in run.notes)
        return
    spans = run.spans.query("step == 2 and rank == 0")
    assert (run.facts.hardware.backend, len(buckets := spans.query("kind == 'all_reduce'"))) == ("nccl", 4)
    assert buckets["end_ms"].min() > spans.query("kind == 'forward'")["end_ms"].item()


def test_works_and_coalesced_broadcasts_are_torchs_own(gpu_lab, tmp_path):
    needs_nccl(gpu_lab, 2)

    def train(rank, device):
        model, step, optimizer = bare.trainer(models.small(), rank, device)
        with dplab.record(model, optimizer, tmp_path):
            tensors = [torch.full((2**22,), float(rank + 1), device=device) for _ in range(3)]
            torch.cuda._sleep(5 * SPIN_CYCLES)
            work = dist.all_reduce(tensors[0], async_op=True)
            at_once = work.is_completed()
            work.wait()
            with dist._coalescing_manager(device=device):
                for tensor in tensors[1:]:
                    dist.broadcast(tensor, 0)
            copies = [tensor.clone() for tensor in tensors]
            summed = functional.all_reduce(torch.ones(2, device=device), "sum", dist.group.WORLD) + 0
            dist.barrier()
            step()
        return at_once, [own.max().item() for own in (*copies, summed)]

    size = gpu_lab.world_size
    assert gpu_lab.call(train) == [(False, [size * (size + 1) / 2, 1, 1, size])] * size
    kinds = dplab.load(tmp_path).spans.query("rank == 0")["kind"].value_counts()
    assert (kinds["broadcast"], kinds["barrier"], kinds["all_reduce"]) == (2, 1, 3)


def test_a_captured_step_is_left_alone(gpu_lab, tmp_path):
    needs_own_gpu(gpu_lab)

    def train(folder):
        def run(rank, device):
            torch.manual_seed(0)
            batch = [own.to(device) for own in models.regression_batch(rank, 0)]
            with torch.cuda.stream(torch.cuda.Stream()):
                model = DistributedDataParallel(models.layers().to(device))
                optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()

                def step():
                    optimizer.zero_grad()
                    models.mse(model, batch).backward()
                    optimizer.step()

                with dplab.record(model, optimizer, folder) if folder else contextlib.nullcontext():
                    for _ in range(11):
                        step()
                    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                        step()
                        time.sleep(0.7)  # the writer's thread wakes meanwhile
                    for _ in range(3):
                        graph.replay()
            torch.cuda.synchronize()
            return {name: own.cpu() for name, own in model.state_dict().items()}

        return run

    torch.testing.assert_close(gpu_lab.call(train(tmp_path)), gpu_lab.call(train(None)), rtol=0, atol=0)
    run = dplab.load(tmp_path)
    assert len(run.step_numbers) == 11 and any("CUDA graphs" in note for note in run.notes)


@pytest.mark.namespaces
def test_an_unedited_script_over_nccl(tmp_path):
    ranks, command = torch.cuda.device_count(), [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    script = Path(__file__).parents[1] / "docs" / "examples" / "unedited.py"
    hosts.privately(
        *hosts.RECORD, *command, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script, cwd=tmp_path
    )
    run = dplab.load(tmp_path / "out")
    assert (run.facts.hardware.backend, run.world_size, len(run.step_numbers)) == ("nccl", ranks, 48)
    assert run.summary()["sent_bytes"] == pytest.approx(run.facts.trained_bytes * 2 * (ranks - 1) / ranks, abs=1)
    assert {"evaluation", "checkpoint", "all_reduce"} <= set(run.spans["kind"])


@pytest.mark.parametrize("cycles", [0, SPIN_CYCLES], ids=["tiny kernels", "a long kernel"])
def test_a_step_is_called_host_bound_only_if_it_is(gpu_lab, tmp_path, cycles):
    needs_own_gpu(gpu_lab)

    def loss(model, batch):
        error = models.mse(model, batch)
        torch.cuda._sleep(cycles)
        return error

    def train(rank, device):
        _, step, _ = bare.trainer(models.wide(100, 16, loss=loss), rank, device)
        with dplab.record(folder=tmp_path):
            for _ in range(200):
                step()

    gpu_lab.call(train)
    assert ("host_bound" in [own.name for own in dplab.diagnose(dplab.load(tmp_path))]) == (not cycles)


@pytest.mark.parametrize(
    "settings",
    [{}, {"autocast": "bf16"}, {"strategy": "fsdp", "param_dtype": "bf16", "activation_checkpointing": "selective"}],
    ids=str,
)
def test_an_estimate_has_the_real_peak_and_step(gpu_lab, settings):
    needs_own_gpu(gpu_lab)
    if not (gpu := gpu_called(gpu_lab.supervisor.hardware.device_name)):
        pytest.skip("needs a GPU that dplab has figures for")
    measured = gpu_lab.run("gpt2", **settings).summary()
    cluster = {"world_size": gpu_lab.world_size, "link": gpu_lab.calibrate()} if gpu_lab.world_size > 1 else {}
    estimated = dplab.estimate("gpt2", gpu=gpu, **cluster, **settings)
    assert estimated.summary()["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.05)
    assert estimated.summary()["step_ms"] == pytest.approx(measured["step_ms"], rel=estimated.facts.uncertainty)
