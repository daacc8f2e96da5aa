"""Real jobs on gloo are recognised from their traces."""

import gc
import json
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import dplab
from dplab.timeline.tables import COLLECTIVES, COMPUTE, EVENT
from dplab.training.strategies.deepspeed_zero import import_library

LAYER_BYTES = [4 * n for n in (256 * 8 + 8, 128 * 256 + 256, 64 * 128 + 128)]  # last layer first
MODEL_BYTES = sum(LAYER_BYTES)


def traced(lab, folder, prepare, **options):
    """`prepare` takes the model, and returns a function that trains on a batch."""

    def train(rank, device):
        learn = prepare(nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 256), nn.Linear(256, 8)))
        batches = iter(torch.utils.data.DataLoader(torch.randn(40, 64), batch_size=4))
        learn(next(batches)), learn(next(batches))
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=2)
        if options.pop("with_gc", False):
            options["experimental_config"] = torch.profiler._ExperimentalConfig(record_python_gc_info=True)
        with torch.profiler.profile(schedule=schedule, **{"record_shapes": True} | options) as profile:
            for step in range(3):
                profile.step() if step else None
                learn(next(batches))
            time.sleep(0.05)  # gloo's thread closes its record after it has woken us
        profile.export_chrome_trace(str(folder / f"{rank}.json"))

    lab.call(train)
    return dplab.load(folder)


def loop(model, optimizer=None, then=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-4)

    def learn(batch):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        then()

    return learn


def sent(run, rank=0):
    """Bytes in a step, by kind, purpose and group."""
    spans = run.spans.query(f"rank == {rank} and step == 1 and kind in {COLLECTIVES}").fillna("")
    return spans.groupby(["kind", "purpose", "group"])["nbytes"].sum().to_dict()


def fsdp1(reshard):
    how = ShardingStrategy.FULL_SHARD if reshard else ShardingStrategy.SHARD_GRAD_OP
    options = {"device_id": torch.device("cpu"), "auto_wrap_policy": ModuleWrapPolicy([nn.Linear])}
    return lambda model: loop(FullyShardedDataParallel(model, sharding_strategy=how, **options))


def fsdp2(reshard, shape=(2,)):
    def prepare(model):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for module in (*model, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        return loop(model)

    return prepare


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize(("wrapper", "job"), [("FSDP1", fsdp1), ("FSDP2", fsdp2)])
def test_fsdp(lab, tmp_path, wrapper, job, reshard):
    run = traced(lab, tmp_path, job(reshard))
    assert (run.facts.observed.wrapper, run.settings.strategy) == (wrapper, "zero3" if reshard else "zero2")
    assert sent(run) == {
        ("all_gather", "weights", (0, 1)): MODEL_BYTES * (1 + reshard),
        ("reduce_scatter", "gradients", (0, 1)): MODEL_BYTES,
    }
    assert list(run.buckets["nbytes"]) == LAYER_BYTES
    assert "record_shapes" not in " ".join(run.notes)
    phases = run.spans.query(f"rank == 0 and step == 1 and kind in {COMPUTE}")
    assert list(phases["name"]) == ["loop", "loader", "loop", "forward", "backward", "loop", "optimizer", "loop"]
    assert (phases["end_ms"] - phases["start_ms"]).sum() == pytest.approx(run.steps["step_ms"][0])


def test_hsdp_and_a_group_that_gloo_does_not_name(tmp_path):
    def with_own_all_reduce(model):
        learn = fsdp2(True, (2, 2))(model)
        return lambda batch: (learn(batch), dist.all_reduce(torch.ones(3)))

    with dplab.Lab(4, "cpu") as lab:
        run = traced(lab, tmp_path, with_own_all_reduce)
    assert (run.facts.observed.wrapper, run.settings.strategy) == ("HSDP", "zero3")
    assert sent(run, rank=3) == {
        ("all_gather", "weights", (2, 3)): 2 * MODEL_BYTES,
        ("reduce_scatter", "gradients", (2, 3)): MODEL_BYTES,
        ("all_reduce", "gradients", (1, 3)): MODEL_BYTES // 2,
        ("all_reduce", "own", (3,)): 12,
    }
    notes = " ".join(run.notes)
    assert "does not say on which process group" in notes
    assert "could not be aligned" not in notes


def test_zero_redundancy_optimizer_broadcasts_weights(lab, tmp_path):
    def prepare(model):
        model = DistributedDataParallel(model)
        return loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), dist.barrier)

    run = traced(lab, tmp_path, prepare)
    assert (run.settings.strategy, run.facts.observed.optimizers) == ("zero1", ("ZeroRedundancyOptimizer", "AdamW"))
    assert sent(run) == {
        ("all_reduce", "gradients", (0, 1)): MODEL_BYTES,
        ("broadcast", "weights", (0, 1)): MODEL_BYTES,
        ("barrier", "own", (0, 1)): 0,
    }
    assert len(run.facts.hardware.hosts) == 2 and run.facts.observed.events == ("compile",)


@pytest.mark.parametrize(
    ("stage", "with_stack", "wrapper", "strategy"),
    [
        (1, True, "DeepSpeed ZeRO-1", "deepspeed-1"),
        (2, True, "DeepSpeed ZeRO-2", "deepspeed-2"),
        (2, False, "", "zero1"),
        (3, False, "DeepSpeed ZeRO-3", "deepspeed-3"),
    ],
)
def test_deepspeed(deepspeed_lab, tmp_path, stage, with_stack, wrapper, strategy):
    def prepare(model):
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
        engine, *_ = import_library(torch.device("cpu")).initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters()),
            config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero},
        )
        return lambda batch: (engine.backward(engine(batch).sum()), engine.step())

    run = traced(deepspeed_lab, tmp_path, prepare, with_stack=with_stack)
    assert (run.facts.observed.wrapper, run.settings.strategy) == (wrapper, strategy)
    assert run.facts.observed.framework == ("DeepSpeed" if wrapper else "")
    assert ("with_stack=True" in " ".join(run.notes)) == (not wrapper)
    by_purpose = {purpose: nbytes for (_, purpose, _), nbytes in sent(run).items()}
    assert by_purpose["gradients"] == MODEL_BYTES <= by_purpose["weights"]


@pytest.fixture(scope="module")
def deepspeed_lab():
    """DeepSpeed patches torch for good."""
    pytest.importorskip("deepspeed")
    with dplab.Lab(2, "cpu") as lab:
        yield lab


def test_compressed_buckets_keep_their_dtype_and_bytes(lab, tmp_path):
    def prepare(model):
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, fp16_compress_hook)
        return loop(model)

    run = traced(lab, tmp_path, prepare)
    assert (run.settings.gradient_dtype, run.facts.trained_bytes) == ("fp16", MODEL_BYTES)
    assert set(run.spans.query("kind == 'all_reduce'")["dtype"]) == {"float16"}
    assert run.buckets["nbytes"].sum() == run.summary()["sent_bytes"] == MODEL_BYTES // 2
    assert dplab.predict(run, bucket_cap_mb=0).buckets["nbytes"].sum() == MODEL_BYTES // 2


def test_a_trace_with_shapes_is_told_its_true_reason(lab, tmp_path):
    run = traced(lab, tmp_path, lambda model: loop(model, then=lambda: dist.all_reduce(torch.ones(99))))
    with pytest.raises(ValueError, match="does not all-reduce its gradients as they arrive") as refusal:
        dplab.predict(run, bucket_cap_mb=1)
    assert "record_shapes" not in " ".join([str(refusal.value), *run.notes])
    assert sent(run) == {("all_reduce", "", (0, 1)): 396}


def test_compiling_and_collecting_garbage(lab, tmp_path):
    def prepare(model):
        sizes, double = iter(range(2, 99)), torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
        return loop(model, then=lambda: (double(torch.ones(next(sizes))), gc.collect(0), dist.barrier()))

    run = traced(lab, tmp_path, prepare, with_stack=True, with_gc=True, record_shapes=False)
    assert run.facts.observed.compiled and run.facts.observed.events == ("gc", "compile")
    events = run.tables.events[run.tables.events["rank"] == 0]
    slices = json.loads((tmp_path / "0.json").read_text())["traceEvents"]
    compiling_ms = sum(own["dur"] for own in slices if own["name"] == "entire_frame_compile") / 1e3
    assert events["value"][events["kind"] == EVENT["compile"]].sum() == pytest.approx(compiling_ms, rel=0.05)
    assert events["value"][events["kind"] == EVENT["gc"]].sum() > 0
