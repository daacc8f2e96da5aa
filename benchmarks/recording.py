"""What recording costs a step, on a model so small that it shows, beside torch.profiler and traceml-ai."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from support import bare, hosts

import dplab
from benchmarks import inputs
from benchmarks.harness import Row, interleaved
from dplab.timeline.significance import paired_gain
from dplab.units import plural

STEPS, PROFILED_STEPS = 3000, 200
ROUNDS = {"cpu": 20, "cuda": 3}


@contextlib.contextmanager
def recorded(model, optimizer):
    with tempfile.TemporaryDirectory() as folder, dplab.record(model, optimizer, folder):
        yield


def mean_step_ms(lab, layers, steps, instrument=lambda *_: contextlib.nullcontext()):
    """Of a whole job, from before the instrument starts until it has written everything."""

    def measure(rank, device):
        model, step, optimizer = bare.trainer(inputs.tiny(layers), rank, device, bucket_cap_mb=inputs.TINY_CAP_MB)
        for _ in range(20):
            step()
        start = time.perf_counter()
        with instrument(model, optimizer):
            for _ in range(steps):
                step()
            if device.type == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps

    return lab.call(measure)[0]


def added(what, ours, theirs, target=""):
    step_us = statistics.mean(theirs) * 1e3
    middle, high, low = (-share * step_us for share in paired_gain(theirs, ours))
    return Row(what, f"{middle:+,.0f} µs ({low:+,.0f} to {high:+,.0f})", f"a bare step: {step_us:,.0f} µs", "", target)


def under_traceml(layers):
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(__file__).with_name("traceml_job.py"), Path(folder, "times")
        traceml = Path(sys.executable).with_name("traceml")
        hosts.privately(traceml, "run", job, "--nproc-per-node=1", "--args", result, layers, cwd=folder)
        return json.loads(result.read_text())


def run():
    # One rank: a second would add far more noise than is being measured, and no work for the instrument.
    with dplab.Lab(1) as lab:
        for layers in (1, 4, 24):
            what, arm = f"a step, {plural(layers, 'bucket')}", partial(mean_step_ms, lab, layers)
            arms = {
                "bare": partial(arm, STEPS),
                "record": partial(arm, STEPS, recorded),
                "profiler": partial(arm, PROFILED_STEPS, lambda *_: torch.profiler.profile()),
            }
            times = interleaved(arms, ROUNDS[lab.device])
            yield added(f"`record` adds to {what}", times["record"], times["bare"], "100 µs")
            yield added(f"torch.profiler adds to {what}", times["profiler"], times["bare"])
            if lab.device == "cpu" and find_spec("traceml_ai") and hosts.has_namespaces():
                yield added(f"traceml-ai adds to {what}", *under_traceml(layers))
