import dataclasses
import math
import signal
import threading
import time
from functools import partial

import pytest
import torch
from support import bare, models
from torch import nn

import dplab
from dplab.search import options, tuner
from dplab.search.hooks import compression_hook

QUICK = {"rounds": 4, "autocast": None, "powersgd_rank": None}  # holding those two saves measuring their offers


def language_model():
    """With a tail, and a backward to hide it behind."""
    return models.with_slow_backward(models.tied(5000, 64), lambda net: net.blocks[1:])


@pytest.fixture(scope="module")
def tuning(lab):
    return lab.tune(language_model(), link=dplab.Link(gbps=0.4), rounds=4, find_unused_parameters=True)


def test_by_default_it_takes_only_what_keeps_the_weights(tuning):
    assert tuning.settings["split_embeddings"] and tuning.settings["find_unused_parameters"] is False
    assert not tuning.settings.keys() & {option.name for option in options.BY_CONSENT}
    assert 0 < tuning.gain.low < tuning.gain.share < tuning.gain.high and tuning.best.weights_difference < 1e-5
    assert "split_embeddings" not in tuning.kwargs and "weights are the default's" in repr(tuning)


def test_the_rest_is_listed_with_its_gain_and_where_that_is_from(tuning):
    listed = tuning.options
    assert list(listed["how"][["accumulate", "autocast", "compile"]]) == ["predicted", "measured", "not tried"]
    assert math.isnan(listed["gain"]["compile"]) and not listed["allowed"].any() and listed["changes"].all()
    assert "enlarges the global batch" in tuning._repr_html_()


def test_its_code_trains_a_bare_script_to_the_labs_weights(lab, tuning):
    workload, code = language_model(), tuning.code()
    spans = lab.run(workload, steps=1, warmup=3, **tuning.settings).spans.query("rank == 0 and kind == 'all_reduce'")
    weights, sent = lab.call(partial(bare.trained_by, code, workload))[0]
    torch.testing.assert_close(lab.state_dict(), weights)
    assert [nbytes for _, nbytes in sent] == sorted(spans["nbytes"])


def test_buckets_alone_and_what_is_allowed(lab):
    workload = models.with_slow_backward(models.wide(4, optimizer=partial(torch.optim.SGD, lr=0.01, fused=True)))
    tuning = lab.tune(workload, link=dplab.Link(gbps=0.25), allow=["gradient_dtype"], **QUICK)
    assert tuning.settings["gradient_dtype"] == "bf16" and "accumulate" not in tuning.settings
    assert tuning.floor_ms < tuning.best.measured_ms < tuning.ddp_only.measured_ms < 0.9 * tuning.arms[0].measured_ms
    assert tuning.kwargs["gradient_as_bucket_view"] and tuning.kwargs.keys() & {"bucket_cap_mb", "bucket_cap_mb_list"}
    assert "rounds the gradients" in repr(tuning) and compression_hook("bf16") in tuning.code()


def per_call(loss=models.mse, most=math.inf, **changes):
    """Each micro-batch costs 8 ms whatever its size, and those of over `most` samples do not fit."""

    def slow_loss(model, batch):
        time.sleep(0.008)
        return loss(model, batch) if len(batch[0]) <= most else torch.empty(2**60)

    return models.small(loss=slow_loss, optimizer=partial(torch.optim.SGD, lr=0.1, fused=True), **changes)


def with_constant_buffer():
    (net := models.layers()).register_buffer("mask", torch.ones(4))
    return net


def test_larger_micro_batches_are_taken_until_memory_runs_out(lab):
    tuning = lab.tune(per_call(most=16, model=with_constant_buffer), accumulate=4, budget_s=50, **QUICK)
    assert (tuning.settings["batch_size"], tuning.settings["accumulate"]) == (16, 2)
    assert tuning.settings["forward_sync_buffers"] is False
    assert [("batch 32" in label, reason) for label, reason in tuning.rejected.items()] == [
        (True, "It ran out of memory.")
    ]


def test_what_would_change_the_weights_is_left_out(lab):
    """BatchNorm's statistics are those of a micro-batch, and its buffers are not constant."""
    tuning = lab.tune(per_call(model=models.with_batch_norm().model), accumulate=2, budget_s=50, **QUICK)
    assert list(tuning.rejected.values()) == ["Its weights are not the default's."]
    assert all(arm.settings.forward_sync_buffers and not arm.settings.batch_size for arm in tuning.arms)


def test_parameters_that_are_really_unused_get_a_static_graph(lab):
    def model():
        (net := models.layers()).register_parameter("spare", nn.Parameter(torch.ones(3)))
        return net

    link = dplab.Link(gbps=100, latency_us=10_000)
    tuning = lab.tune(
        models.small(model=model), link=link, find_unused_parameters=True, gradient_as_bucket_view=False, **QUICK
    )
    assert tuning.kwargs == {"static_graph": True}


def test_a_latency_bound_tail_gains_nothing_from_bf16_and_is_not_in_the_floor(lab):
    link = dplab.Link(gbps=100, latency_us=15_000)
    tuning = lab.tune(models.tied(2000, 16), link=link, rounds=4, candidates=[], find_unused_parameters=True)
    assert tuning.is_tie and tuning.floor_ms < 20 < 60 < tuning.arms[0].measured_ms  # two all-reduces of 30 ms
    assert "No cap will help with embed.weight" in tuning.advice and "bf16" not in tuning.advice


def test_a_candidate_that_needs_another_model_gets_it(lab):
    def loss(model, batch):
        time.sleep(0.02 * ("forward" not in vars(model.module[0])))  # which checkpointing replaces
        return models.mse(model, batch)

    candidates = [{"activation_checkpointing": "full"}]
    assert lab.tune(models.small(loss=loss), rounds=4, budget_s=50, candidates=candidates).settings == candidates[0]


def test_the_budget_ends_a_run_that_would_not(lab):
    def loss(model, batch):
        time.sleep(600 * model.gradient_as_bucket_view)
        return models.mse(model, batch)

    tuning = lab.tune(models.small(loss=loss), budget_s=2)
    assert (
        tuning.is_tie
        and "budget ran out" in repr(tuning)
        and "A tie" not in repr(tuning)
        and "def wrap" in tuning.code()
    )
    with pytest.raises(ValueError, match="ran out before the first steps"):
        lab.tune(models.small(), budget_s=1e-9)


def test_a_clear_gain_is_kept_when_the_rounds_are_cut_short(lab, monkeypatch):
    def confirm(self):
        """Three rounds, in which the candidate's steps take a tenth, a half and two thirds as long."""
        for default_ms, own_ms in ((100, 10), (20, 10), (15, 10)):
            steps = (dplab.predict(dplab.estimate("mlp", step_ms=ms)) for ms in (default_ms, own_ms))
            self._rounds.append(dict(enumerate(steps)))
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner._Tuner, "_confirm", confirm)
    tuning = lab.tune(models.small(), budget_s=50, candidates=[{"bucket_cap_mb": 5}])
    assert tuning.settings == {"bucket_cap_mb": 5} and "not yet confirmed" in repr(tuning)


def test_an_interrupt_keeps_the_best_so_far(lab, monkeypatch):
    def confirm(self):
        threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        real(self)

    real, pids = tuner._Tuner._confirm, lab.run(models.small(), steps=1) and lab.pids
    monkeypatch.setattr(tuner._Tuner, "_confirm", confirm)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        tuning = lab.tune(per_call(), accumulate=4, budget_s=50, **QUICK)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (tuning.settings["batch_size"], tuning.settings["accumulate"]) == (32, 1) and math.isnan(tuning.gain.low)
    assert "not yet confirmed" in repr(tuning) and "interrupted" in repr(tuning)
    assert "gradient_accumulation_steps=1" in tuning.code() and "do not accumulate" in tuning.code()
    assert lab.run(models.small(), steps=1) and lab.pids == pids


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"allow": ["powersgd"]}, "Did you mean 'powersgd_rank'"),
        ({"allow": 3}, "not a list"),
        ({"budget_s": 0}, "budget_s=0"),
    ],
)
def test_wrong_arguments_are_named(lab, arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        lab.tune(models.small(), **arguments)


def test_a_fused_optimizer_keeps_its_groups_and_gives_the_same_weights(lab):
    def optimizer(own):
        return torch.optim.AdamW([{"params": own[:2], "lr": 0.05}, {"params": own[2:]}], betas=(0.5, 0.6), foreach=True)

    workload = models.small(optimizer=optimizer)
    lab.run(workload, steps=2, fused_optimizer=True)
    torch.testing.assert_close(
        lab.state_dict(),
        models.train_alone(dataclasses.replace(workload, optimizer=lambda own: optimizer(list(own))), 2, 4)[0],
    )
