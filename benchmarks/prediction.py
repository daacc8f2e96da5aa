"""Predicted step times against measured ones, on caps that the prediction has not seen."""

import dataclasses
from functools import partial

import msgspec
import numpy as np
from support.timelines import one_rank

import dplab
from benchmarks.harness import Row, can_shape, compared, interleaved, on_shaped_link, timed
from dplab.costs.link import Contention
from dplab.simulation.simulator import Predictor

WORKLOADS = ("mlp", "resnet18", "gpt")
CAPS = (0.3, 2, 6, 12, 40)
ROUNDS = 4
STEPS = 6


def errors(*placement):
    """By workload: the errors of dplab, of a plain queue, and of one half of the measurements against the other."""
    found = {}
    with dplab.Lab(*placement) as lab:
        link = lab.calibrate()
        print(link.contention)
        for workload in WORKLOADS:
            arms = {cap: partial(lab.run, workload, steps=STEPS, bucket_cap_mb=cap) for cap in CAPS}
            before = interleaved(arms, ROUNDS // 2)
            source = lab.run(workload, steps=24)  # the one profiled run, at torch's default
            after = interleaved(arms, ROUNDS // 2)
            halves = [[np.concatenate([r.timed_ms for r in half[cap]]) for half in (before, after)] for cap in CAPS]
            truth = np.array([np.median(np.concatenate(own)) for own in halves])
            found[workload] = (
                np.array([dplab.predict(source, bucket_cap_mb=cap).medians["step_ms"] for cap in CAPS]) / truth - 1,
                np.array([plain_queue_ms(source, link, cap) for cap in CAPS]) / truth - 1,
                np.array([np.median(first) / np.median(second) - 1 for first, second in halves]),
            )
    return found


def plain_queue_ms(source, link, cap):
    """The same gradient times and link curve, first in first out, with no contention."""
    free = dataclasses.replace(link, contention=Contention(launch_ms=0))
    predictor = Predictor(dplab.Timeline(msgspec.structs.replace(source.facts, calibration=free), source.tables))
    return predictor.step_ms(predictor.settings(bucket_cap_mb=cap))


def described(shares):
    shares = np.abs(np.concatenate(shares))
    return f"mean {shares.mean():.1%}, worst {shares.max():.1%}"


def run():
    links = {"the real link": errors()}
    if can_shape():
        links |= {f"a shaped {gbps} Gb/s": on_shaped_link(gbps, errors, 2, "cpu") for gbps in (1.2, 3)}
    groups = {name: list(found.values()) for name, found in links.items()}
    groups["all links"] = [own for group in groups.values() for own in group]
    for name, group in groups.items():
        ours, plain, noise = map(described, zip(*group, strict=True))
        yield Row(
            f"Prediction error on {name}", ours, f"plain queue: {plain}; repeat measurement: {noise}", "", "2%, 5%"
        )
    for name, found in links.items():
        for workload, (ours, *_) in found.items():
            print(f"<!-- {name}, {workload}, caps {CAPS}: {np.round(100 * ours, 1)} -->")

    def predict(tensors):
        run = one_rank([2**20] * tensors)
        return timed(dplab.predict, run, world_size=1024, link="infiniband-400g", bucket_cap_mb=1)

    times = interleaved({tensors: predict(tensors) for tensors in (1000, 10_000)}, 10)
    yield compared("`predict`, 10,000 tensors, 1,024 ranks", times[10_000], "1,000 tensors", times[1000], "10")
