"""The tuner's answer with everything allowed, in bare scripts, against an exhaustive sweep."""

import contextlib
import dataclasses
import itertools
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from support import models

import dplab
from benchmarks.embeddings import wrap_of, zipf
from benchmarks.harness import Row, can_shape, compared, interleaved, on_shaped_link
from dplab.search.code import wrapping_code

GBPS = 0.3  # where the all-reduces take about four times as long as a micro-batch
TRIALS = 20
# Those that share a compiled graph come together.
GRAPHS = {
    "compile": (None, True),
    "autocast": (None, "bf16"),
    "split_embeddings": (False, True),
    "bucket_cap_mb": (None, 1),
}
OTHERS = {"gradient_as_bucket_view": (False, True), "fused_optimizer": (False, True), "accumulate": (1, 2, 4, 8)}
HOOKS = ({}, {"gradient_dtype": "bf16"}, {"powersgd_rank": 4})


def workload():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=4000, n_positions=128, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.use_cache, tokens = False, zipf(4000)
    return dplab.Workload(
        partial(GPT2LMHeadModel, config),
        lambda rank, index: tokens(rank, index)[:2],
        lambda model, batch: model(batch, labels=batch).loss,
    )


def grid(choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def every_setting():
    sharded = grid({"strategy": ("zero1", "zero2", "fsdp"), "autocast": (None, "bf16"), "accumulate": (1, 2, 4, 8)})
    small_caps = grid(GRAPHS | {"compile": [None], "bucket_cap_mb": [0.25]})
    for parts in (*itertools.product([*grid(GRAPHS), *small_caps], grid(OTHERS), HOOKS), *zip(sharded)):
        with contextlib.suppress(ValueError):
            yield dplab.Settings(**{name: own for part in parts for name, own in part.items()})


def micro_batch_ms(rank, device, job, settings, code, steps):
    """A bare script."""
    graph = [getattr(settings, name) for name in GRAPHS]
    if settings.compile and getattr(dist, "compiled_for", None) != graph:
        dist.compiled_for = graph
        torch.compiler.reset()
    torch.manual_seed(0)
    model, indices, times = wrap_of(code)(job.model()), itertools.count(), []
    if settings.spec.stage == 1:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=settings.fused_optimizer or None)
    for _ in range(2 + steps):
        start = time.perf_counter()
        for left in reversed(range(settings.accumulate)):
            if settings.spec.sharder:
                model.set_requires_gradient_sync(not left)
            with model.no_sync() if left and not settings.spec.sharder else contextlib.nullcontext():
                job.loss(model, job.data(rank, next(indices))).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[2:]) / settings.accumulate


def measure():
    job = workload()
    with dplab.Lab(2, "cpu") as lab:
        start = time.perf_counter()
        tuning = lab.tune(job, allow="all")
        tune_s = time.perf_counter() - start
        print(tuning)

        def bare(settings, steps):
            code = wrapping_code(settings, tuning.inspection.structure)
            return lab.call(partial(micro_batch_ms, job=job, settings=settings, code=code, steps=steps))[0]

        start = time.perf_counter()
        swept = {settings: bare(settings, 3) for settings in every_setting()}
        sweep_s = time.perf_counter() - start

        # The sweep's best few are measured again, and their best once more, or its luck would count.
        few = interleaved({own: partial(bare, own, 4) for own in sorted(swept, key=swept.get)[:6]}, 2)
        best = min(few, key=lambda own: statistics.mean(few[own]))
        arms = {"tuned": tuning.best.settings, "sweep": best, "default": dplab.Settings()}
        times = interleaved({name: partial(bare, own, 8) for name, own in arms.items()}, 8)
    return times, {name: own.describe() for name, own in arms.items()}, tune_s, sweep_s, len(swept)


def with_nothing_to_gain():
    """There is a table to split and an optimizer to fuse, but the time goes to the loss's own products."""
    tied, matrix = models.tied(200, 8), torch.ones(640, 640)
    return dataclasses.replace(
        tied, loss=lambda *given: tied.loss(*given) + 0 * sum((matrix @ matrix).sum() for _ in range(12))
    )


def run():
    if can_shape():
        times, labels, tune_s, sweep_s, count = on_shaped_link(GBPS, measure)
        what = f"A micro-batch with the tuner's answer ({labels['tuned']})"
        yield compared(what, times["tuned"], f"the sweep's best ({labels['sweep']})", times["sweep"], "1.053")
        yield compared("Likewise", times["tuned"], "default", times["default"])
        swept = f"sweep of {count} settings: {sweep_s:.0f} s"
        yield Row("`lab.tune`, everything allowed", f"{tune_s:.0f} s", swept, f"{tune_s / sweep_s:.2f}", "0.1")

    with dplab.Lab() as lab:
        job, held = with_nothing_to_gain(), {"autocast": None, "powersgd_rank": None}
        claims = sum(not lab.tune(job, seed=seed, **held).is_tie for seed in range(TRIALS))
    yield Row("Gains claimed where there is none", f"{claims} of {TRIALS}", target="1 of 20")
