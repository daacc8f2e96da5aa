"""The tuner's answer, in bare DDP, against torch's default and an exhaustive sweep."""

import statistics
import time
from functools import partial

import numpy as np
import torch.distributed as dist
from support import models

import dplab
from benchmarks.harness import Row, bare_step_ms, can_shape, compared, interleaved, on_shaped_link
from dplab.costs import buckets

GBPS = 1.5  # where gpt-tiny's all-reduces take about as long as its backward
SWEEP_STEPS = 18  # as many as the tuner gives each of its arms
TRIALS = 20


def every_uniform_cap(run):
    """One cap for each layout that a uniform cap can give."""
    parameters, order = run.facts.parameters, [index for bucket in run.facts.buckets for index in bucket]
    filled = np.cumsum([0, *(parameters[index].nbytes for index in order)])
    caps = np.unique(np.abs(filled[:, None] - filled)) / 2**20
    return list(
        {buckets.layout(parameters, order, run.settings.changed(bucket_cap_mb=cap)): cap for cap in caps}.values()
    )


def alone_ms(lab):
    """Both ranks compute, each in a group of its own."""

    def own_group(rank, device):
        dist.own_group = [dist.new_group([each]) for each in range(2)][rank]

    lab.call(own_group)
    return partial(bare_step_ms, lab, "gpt", 6, process_group=OwnGroup())


class OwnGroup:
    """Becomes that group when it is unpickled on a rank."""

    def __reduce__(self):
        return getattr, (dist, "own_group")


def measure():
    with dplab.Lab(2, "cpu") as lab:
        start = time.perf_counter()
        tuning = lab.tune("gpt")
        tune_s = time.perf_counter() - start

        caps = every_uniform_cap(tuning.timeline)
        start = time.perf_counter()
        swept = {cap: bare_step_ms(lab, "gpt", SWEEP_STEPS, bucket_cap_mb=cap) for cap in caps}
        sweep_s = time.perf_counter() - start

        # The sweep's best is measured again, or its luck would count.
        options = {"tuned": tuning.kwargs, "default": {}, "sweep": {"bucket_cap_mb": min(swept, key=swept.get)}}
        arms = {name: partial(bare_step_ms, lab, "gpt", 6, **own) for name, own in options.items()}
        return interleaved(arms | {"alone": alone_ms(lab)}, 8), tuning.kwargs, tune_s, sweep_s, len(caps)


def run():
    if can_shape():
        times, kwargs, tune_s, sweep_s, layouts = on_shaped_link(GBPS, measure)
        lost = {name: np.array(times[name]) - statistics.median(times["alone"]) for name in ("tuned", "default")}
        yield compared(f"Time lost to communication with `{kwargs}`", lost["tuned"], "default", lost["default"], "0.5")
        yield compared("Step with the tuner's answer", times["tuned"], "the sweep's best", times["sweep"], "1.02")
        yield Row(
            "`lab.tune`",
            f"{tune_s:.0f} s",
            f"sweep of {layouts} layouts: {sweep_s:.0f} s",
            f"{tune_s / sweep_s:.2f}",
            "0.2",
        )

    with dplab.Lab() as lab:
        same = [{"bucket_cap_mb": None}] * 2
        claims = sum(not lab.tune(models.wide(), candidates=same, seed=seed).is_tie for seed in range(TRIALS))
    yield Row("Gains claimed between identical arms", f"{claims} of {TRIALS}", target="1 of 20")
