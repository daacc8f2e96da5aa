"""Every strategy trains as one process would, and sends and holds what it says."""

import gc
import sys
import time

import psutil
import pytest
import torch
from support import bare, models
from torch import nn

import dplab
from dplab.config.strategies import STRATEGIES
from dplab.timeline.tables import COLLECTIVES
from dplab.training.blocks import find_blocks

MODELLED = [name for name, spec in STRATEGIES.items() if spec.sharder != "deepspeed"]
EXACT = [
    *({"strategy": name} for name in STRATEGIES),
    {"strategy": "bucketed", "bucket_cap_mb": 0.001},
    {"strategy": "bucketed", "bucket_cap_mb": 0.001, "all_reduce": "ring"},
    {"strategy": "bucketed", "all_reduce": "tree", "link": dplab.Link(gbps=1)},
    {"strategy": "horovod-style", "bucket_cap_mb": 0.001},
    {"strategy": "fsdp", "no_sync": False, "link": dplab.Link(gbps=1)},
    {"strategy": "hsdp", "shard_size": 1, "activation_checkpointing": "full"},
    {"strategy": "fsdp", "activation_checkpointing": "selective", "reduce_dtype": "fp32"},
    {"compile": "aot_eager"},
]


@pytest.fixture(params=["lab", "lab3"])
def either(request):
    return request.getfixturevalue(request.param)


def collectives(run, rank=0):
    spans = run.spans[run.spans["kind"].isin(COLLECTIVES)].query(f"rank == {rank} and step == 0").sort_values("order")
    return list(zip(spans["kind"], spans["nbytes"], strict=True))


def trained(lab, settings):
    lab.run(models.tied(), steps=2, warmup=3, accumulate=2, max_grad_norm=0.05, **settings)
    weights = lab.state_dict()
    torch.testing.assert_close(lab.state_dict(lab.world_size - 1), weights, rtol=0, atol=0)
    return weights, models.train_alone(models.tied(), lab.world_size, 5, 2, 0.05)[0]


@pytest.mark.parametrize("settings", EXACT, ids=str)
def test_weights_equal_one_process(either, settings):
    torch.testing.assert_close(*trained(either, settings), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"gradient_dtype": "fp16"}, 0.002),
        ({"gradient_dtype": "bf16"}, 0.01),
        ({"powersgd_rank": 3}, 0.35),
        ({"strategy": "fsdp", "param_dtype": "bf16", "reduce_dtype": "fp32"}, 0.1),
        ({"strategy": "deepspeed-2", "param_dtype": "bf16"}, 0.1),
    ],
    ids=str,
)
def test_lossy_settings_stay_near(either, settings, tolerance):
    """The error is a share of how far training has moved the weights."""
    weights, expected = trained(either, settings)
    start = models.train_alone(models.tied(), 1, 0)[0]
    error, moved = (sum((other[name] - expected[name]).square().sum() for name in start) for other in (weights, start))
    assert 0 < (error / moved).sqrt() < tolerance


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_collectives_agree_with_the_profiler(either, strategy):
    def data(rank, index):  # profiles step 0, from its batch to the next
        if index == 3:
            torch.dplab_test_profile = torch.profiler.profile(record_shapes=True)
            torch.dplab_test_profile.start()
        if index == 4:
            time.sleep(0.1)  # gloo's thread closes its record after it has woken us
            torch.dplab_test_profile.stop()
        return models.regression_batch(rank, index)

    run = either.run(models.small(data=data), steps=2, warmup=3, strategy=strategy)
    theirs = either.call(lambda *_: bare.gloo_events(torch.dplab_test_profile))[1]
    # The profiler notes an all-gather's input, and gloo does a reduce-scatter by an all-reduce.
    ours = [
        (kind.replace("reduce_scatter", "all_reduce"), nbytes // (either.world_size if kind == "all_gather" else 1))
        for kind, nbytes in collectives(run, 1)
    ]
    if strategy == "parameter-server":  # a rank that only receives has no input for the profiler to note
        ours, theirs = ([(kind, nbytes * (kind == "gather")) for kind, nbytes in own] for own in (ours, theirs))
    assert sorted(ours) == theirs


@pytest.mark.parametrize("strategy", MODELLED)
def test_the_simulators_plan_is_what_runs(either, strategy):
    workload, settings = models.tied(), {"accumulate": 2}
    if STRATEGIES[strategy].own_settings >= {"bucket_cap_mb"}:
        settings["bucket_cap_mb"] = 0.001
    plan = dplab.predict(either.run(workload, steps=1), strategy=strategy, **settings)
    run = either.run(workload, steps=1, strategy=strategy, **settings)
    assert collectives(plan) == collectives(run)
    assert plan.summary()["sent_bytes"] == run.summary()["sent_bytes"]
    assert list(map(set, plan.facts.buckets)) == list(map(set, run.facts.buckets))


def test_hsdp_on_two_by_two(lab4):
    settings = {"strategy": "hsdp", "shard_size": 2}
    torch.testing.assert_close(*trained(lab4, settings), rtol=1e-4, atol=1e-5)
    link = dplab.Link.two_level(within=dplab.Link(gbps=0.05), between=dplab.Link(gbps=0.005), ranks_per_node=2)
    run = lab4.run(models.tied(500, 64), steps=2, link=link, **settings)
    plan = dplab.predict(lab4.run(models.tied(500, 64), steps=2), link=link, **settings)
    assert sorted(collectives(plan)) == sorted(collectives(run)) and run.settings.strategy == "hsdp"
    assert set(plan.spans["group"].dropna()) == set(run.spans["group"].dropna()) == {(0, 1), (2, 3), (0, 2), (1, 3)}
    assert plan.summary()["transfer_ms"] == pytest.approx(run.summary()["transfer_ms"], rel=0.2)
    with pytest.raises(ValueError, match="shard_size=3 does not divide the 4 ranks"):
        lab4.run(models.tied(), strategy="hsdp", shard_size=3)


@pytest.mark.parametrize("settings", [{"batch_size": 16}, {"batch_size": 4, "accumulate": 4}], ids=str)
def test_a_batch_size_cuts_the_same_samples_anew(lab, settings):
    run = lab.run(models.tied(), steps=1, warmup=2, **settings)
    torch.testing.assert_close(lab.state_dict(), models.train_alone(models.tied(), 2, 3, 2)[0], rtol=1e-4, atol=1e-5)
    assert set(run.steps["samples"]) == {16}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed-3"])
def test_lora_equals_one_process_and_is_predicted(lab, strategy):
    workload = models.with_lora()
    run = lab.run(workload, steps=1, warmup=3, strategy=strategy)
    torch.testing.assert_close(lab.state_dict(), models.train_alone(workload, 2, 4)[0], rtol=1e-4, atol=1e-5)
    for source in (run, dplab.estimate(workload, step_ms=10, device="cpu")):
        plan = dplab.predict(source, world_size=2, link="pcie", strategy=strategy)
        assert plan.summary()["sent_bytes"] == pytest.approx(run.summary()["sent_bytes"], rel=0.01)


def test_ddp_with_adam_holds_twenty_bytes_a_parameter_and_activations_follow_the_batch(lab):
    def memory(rows):
        data = lambda rank, index: (torch.ones(rows, 384),) * 2  # noqa: E731
        return lab.run(models.wide(data=data), steps=1).memory.loc[0]

    few, many = memory(8), memory(32)
    assert few["total"] - few["activations"] == pytest.approx(20 * 8 * 385 * 384, rel=1e-4)
    assert (few["activations"], many["activations"]) == (9 * 8 * 384 * 4, 9 * 32 * 384 * 4)  # 8 outputs and the batch


@pytest.mark.parametrize("width", [1, 5, 7])
def test_the_ring_sends_two_n_minus_one_over_n(either, width):
    ranks = either.world_size
    workload = models.wide(width=width, model=lambda: nn.Linear(width, width, bias=False))
    run = either.run(workload, steps=1, strategy="bucketed", all_reduce="ring")
    sent, ideal = run.steps["sent_bytes"], 2 * (ranks - 1) / ranks * 4 * width**2
    assert sent.mean() == pytest.approx(ideal)
    assert (sent - ideal).abs().max() < 8
    assert len(collectives(run)) == 2 * (ranks - 1)


def test_the_servers_link_carries_more_with_more_ranks(lab, lab3):
    runs = [own.run(models.small(), steps=1, strategy="parameter-server") for own in (lab, lab3)]
    assert [run.summary()["sent_bytes"] for run in runs] == [4352, 2 * 4352]


def test_accumulation_under_fsdp_counts_its_bytes(lab):
    def scattered(no_sync):
        run = lab.run(models.small(), steps=1, strategy="zero3", accumulate=3, no_sync=no_sync)
        return sum(nbytes for kind, nbytes in collectives(run) if kind == "reduce_scatter")

    assert (scattered(True), scattered(False)) == (4352, 3 * 4352)


@pytest.mark.parametrize("strategy", ["ddp", "bucketed"])
def test_synchronised_batch_norm_equals_one_large_batch(either, strategy):
    workload = models.small(model=models.with_batch_norm().model, optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
    run = either.run(workload, steps=2, warmup=2, sync_batch_norm=True, strategy=strategy)
    torch.testing.assert_close(either.state_dict(), models.train_alone(workload, either.world_size, 4)[0])
    spans = run.spans.query("rank == 0 and step == 0")
    own = spans.query("kind == 'all_reduce' and bucket < 0")
    for (_, phase), (_, collective) in zip(
        spans.query("kind in ('forward', 'backward')").iterrows(), own.iterrows(), strict=True
    ):
        assert phase["start_ms"] < collective["start_ms"] < phase["end_ms"]


def test_blocks_are_found_or_named():
    from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        gpt, bert = GPT2LMHeadModel(GPT2Config(n_layer=3)), BertForMaskedLM(BertConfig(num_hidden_layers=2))
    assert find_blocks(gpt) == list(gpt.transformer.h)
    assert find_blocks(bert) == list(bert.bert.encoder.layer)
    assert find_blocks(gpt, ("GPT2MLP", "transformer.h.0")) == [
        gpt.transformer.h[0],
        *(b.mlp for b in gpt.transformer.h[1:]),
    ]
    with pytest.raises(ValueError, match="Did you mean 'GPT2Block'"):
        find_blocks(gpt, ("GPTBlock",))


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "naive", "bucket_cap_mb": 1},
        {"strategy": "zero3", "find_unused_parameters": True},
        {"strategy": "ddp", "all_reduce": "ring"},
        {"strategy": "deepspeed-2", "autocast": "fp16"},
        {"strategy": "zero1", "blocks": "Block"},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[1]):
        dplab.Settings(**settings)


def test_switching_strategy_leaks_nothing(lab):
    def held(rank, device):
        gc.collect()
        tensors = sum(isinstance(thing, torch.Tensor) for thing in gc.get_objects())
        return tensors, psutil.Process().num_threads(), psutil.Process().num_fds()

    counts = []
    for _ in range(3):
        for settings in [*EXACT[:-1], {}]:
            lab.run(models.small(), steps=1, **settings)
        counts.append(lab.call(held))
    assert counts[1] == counts[2]
    assert lab.call(lambda *_: repr(nn.functional.linear)) == [repr(nn.functional.linear)] * 2


def test_without_deepspeed_the_message_says_so(monkeypatch):
    from dplab.training.strategies.deepspeed_zero import import_library

    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    with pytest.raises(ValueError, match="pip install deepspeed"):
        import_library(torch.device("cpu"))


def test_a_comparison(lab):
    comparison = lab.compare(models.wide(), ["naive", {"strategy": "bucketed", "bucket_cap_mb": 1}, "fsdp"], steps=2)
    table = comparison.table
    assert list(table.index) == ["naive", "bucketed, cap 1 MiB", "fsdp"]
    assert table["sent_bytes"].iloc[2] == 1.5 * table["sent_bytes"].iloc[0]
    assert table["memory_bytes"].is_monotonic_decreasing
    assert "4.51 MiB" in repr(comparison)
    assert len(dplab.memory_chart(*comparison).layout.yaxis.tickvals) == 6


@pytest.mark.parametrize(
    ("ranks", "expected"), [(4, [52.5, 41.3, 30]), (64, [31.4, 16.6, 1.88]), (1024, [30.1, 15.1, 0.12])]
)
def test_the_calculator_gives_the_zero_papers_table(ranks, expected):
    assert list(dplab.zero_memory(7.5e9, ranks)["total"]) == pytest.approx([120, *expected], rel=0.003, abs=0.005)


def test_ddp_or_fsdp_for_a_model_that_does_not_fit():
    one = dplab.estimate("gpt2-xl", tflops=300)
    ddp, fsdp = (dplab.predict(one, world_size=64, link="infiniband-400g", strategy=s) for s in ("ddp", "zero3"))
    assert fsdp.summary()["sent_bytes"] == pytest.approx(1.5 * ddp.summary()["sent_bytes"], rel=0.03)
    assert ddp.memory["optimizer"][0] == pytest.approx(64 * fsdp.memory["optimizer"][0], rel=0.01)
    assert ddp.memory["activations"][0] == fsdp.memory["activations"][0] > 1e9
    assert 0 < fsdp.summary()["overlap"] < 1


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_a_sharded_model_is_not_also_kept_whole(lab, strategy):
    def live_bytes(*_):
        """By the garbage collector's list, which owes nothing to the strategy's own account."""
        gc.collect()
        plain = [own for own in gc.get_objects() if type(own) in (torch.Tensor, torch.nn.Parameter)]
        return sum({own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in plain}.values())

    workload = models.wide(8, 1024, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    lab.run(models.small(), steps=1)
    left_by_others = lab.call(live_bytes)
    run = lab.run(workload, steps=1, strategy=strategy)
    assert lab.call(live_bytes) == pytest.approx(
        [run.facts.trained_bytes / 2 + own for own in left_by_others], rel=0.02
    )
