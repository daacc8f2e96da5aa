"""Each strategy's schedule against what really runs."""

import pickle

import msgspec
import pytest
import torch
from support import live_bytes, models
from support.loops import loop
from support.timelines import one_rank
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import dplab
from dplab.config.strategies import STRATEGIES
from dplab.simulation.measured import scheduled_memory

MIXED = {"strategy": "fsdp", "param_dtype": "bf16", "reduce_dtype": "fp32"}
VARIANTS = [
    *({"strategy": name} for name in STRATEGIES if name not in ("zero3", "hsdp")),
    {"gradient_as_bucket_view": True, "accumulate": 2},
    {"strategy": "hsdp", "shard_size": 1},
    {"strategy": "zero2", "accumulate": 2, "no_sync": False},
    MIXED | {"accumulate": 3},
]


def wide(rows):
    return models.wide(6, 512, data=lambda rank, index: torch.ones(2, rows, 512).unbind())


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_memory_and_bytes_from_shapes_are_those_of_a_real_step(lab, settings):
    workload = wide(32 if "param_dtype" in settings else 512)  # many CPUs are very slow in bf16
    estimated = dplab.estimate(workload, step_ms=100, device="cpu")
    predicted = dplab.predict(estimated, world_size=2, link="pcie", **settings)
    # gloo's own buffers and Python's objects are in the count too.
    assert predicted.summary()["peak_bytes"] == pytest.approx(live_bytes.peak_bytes(lab, workload, **settings), rel=0.1)
    run = lab.last
    assert predicted.summary()["sent_bytes"] == pytest.approx(run.summary()["sent_bytes"], rel=1e-4)
    state = ["parameters", "gradients", "buckets", "optimizer"]
    for own in (predicted.facts.memory[0], scheduled_memory(run.facts)):
        assert [getattr(own, part) for part in state] == pytest.approx(list(run.memory.max()[state]), rel=0.02)


@pytest.mark.parametrize(("strategy", "passes"), [("zero2", 2), ("fsdp", 3)])
def test_a_reduce_scatter_costs_what_the_emulator_makes_it(lab, strategy, passes):
    link, workload = dplab.Link(gbps=0.2), models.wide(4)
    predicted = dplab.predict(lab.run(workload, steps=2), strategy=strategy, link=link)
    assert predicted.summary()["transfer_ms"] == pytest.approx(passes * predicted.facts.trained_bytes / 2 * 8e-6 / 0.2)
    measured = lab.run(workload, steps=2, strategy=strategy, link=link)
    assert measured.summary()["transfer_ms"] == pytest.approx(predicted.summary()["transfer_ms"], rel=0.15)


@pytest.mark.parametrize(
    "source", [{"strategy": name} for name in ("naive", "zero1", "deepspeed-2")] + [MIXED], ids=str
)
def test_any_strategys_run_is_a_source(lab, source):
    workload = models.tied(500, 96)
    predicted = dplab.predict(
        lab.run(workload, steps=2, **source), strategy="ddp", link="ethernet-1g", bucket_cap_mb=100
    )
    assert predicted.summary()["sent_bytes"] == lab.run(workload, steps=1).summary()["sent_bytes"]
    assert predicted.summary()["exposed_transfer_ms"] > 2


def test_a_recording_of_fsdp_is_a_source(lab, tmp_path):
    lab.call(loop(tmp_path, wrap="fsdp", workload=models.small()))
    run = dplab.load(tmp_path)
    larger = dplab.predict(run, strategy="hsdp", shard_size=2, world_size=8, link="pcie", batch_size=16)
    assert larger.summary()["sent_bytes"] == pytest.approx(run.summary()["sent_bytes"] + 4352 / 2 * 1.5)
    assert any("in proportion to the batch" in note for note in larger.notes)


def test_recordings_with_small_collectives_compiled_or_under_powersgd(lab, tmp_path):
    def gather(rank, step, optimizer):
        torch.distributed.all_gather(list(torch.empty(2, 2)), torch.ones(2))

    lab.call(loop(tmp_path / "a", wrap="compile", after_step=gather))
    assert any("was compiled" in note for note in dplab.predict(dplab.load(tmp_path / "a"), bucket_cap_mb=1).notes)

    def low_rank_powersgd(state, bucket):
        return powerSGD_hook.default.allreduce_hook(None, bucket)

    lab.call(loop(tmp_path / "b", hook=low_rank_powersgd))
    with pytest.raises(ValueError, match="PowerSGD"):
        dplab.predict(dplab.load(tmp_path / "b"), bucket_cap_mb=1)


def test_a_run_of_the_lab_knows_its_shapes_but_does_not_pickle_them(lab):
    run = lab.run(workload := wide(512), steps=2)
    changes = {"activation_checkpointing": "full", "batch_size": 1024, "blocks": "Linear"}
    predicted, measured = dplab.predict(run, **changes), lab.run(workload, steps=1, **changes)
    assert predicted.memory["activations"][0] == pytest.approx(measured.memory["activations"][0], rel=0.3)
    assert predicted.summary()["forward_ms"] > 1.5 * run.summary()["forward_ms"]
    assert pickle.loads(pickle.dumps(run)).workload is None


def test_the_micro_batches_between_are_all_drawn():
    run = dplab.predict(one_rank([10**6] * 4), world_size=2, link=dplab.Link(gbps=8), accumulate=7, no_sync=False)
    spans = run.spans.query("rank == 0 and kind == 'all_reduce'")
    assert list(spans["order"]) == list(range(7)) and list(spans["end_ms"]) == pytest.approx(
        [154 * n for n in range(1, 8)]
    )


def test_a_fitted_link_counts_its_latency_once():
    true = dplab.Link.preset("nvlink-h100")
    made = dplab.predict(one_rank([25 * 2**20] * 8), world_size=8, link=true, bucket_cap_mb=25)
    hardware = msgspec.structs.replace(made.facts.hardware, backend="nccl")
    facts = msgspec.structs.replace(made.facts, settings=made.settings.changed(link=None), hardware=hardware)
    fitted = dplab.predict(dplab.Timeline(facts, made.tables)).settings.link
    assert fitted.all_reduce_ms(2**20, 8) == pytest.approx(true.all_reduce_ms(2**20, 8), rel=0.25)


def test_a_saved_run_in_mixed_precision_keeps_it_under_ddp(lab, tmp_path):
    lab.run(wide(32), steps=2, **MIXED).save(tmp_path / "run")
    run = dplab.load(tmp_path / "run")
    same, ddp = dplab.predict(run), dplab.predict(run, strategy="ddp")
    assert (ddp.settings.autocast, ddp.summary()["sent_bytes"]) == ("bf16", run.facts.trained_bytes)
    assert [own.facts.memory_over_time.nbytes["temporaries"][-1] for own in (same, ddp)] == [0, 0]
