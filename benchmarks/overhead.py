"""What the instrument adds to a step, and what a warm rerun costs."""

import contextlib
import itertools
import statistics
import tempfile
from functools import partial

import torch

import dplab
from benchmarks import inputs
from benchmarks.harness import WARMUP, bare_step_ms, compared, interleaved, timed, timing_lab, versus
from dplab.tracing.tracer import GRADIENT_SAMPLING
from dplab.units import plural

ROUNDS = {"cpu": 16, "cuda": 4}  # a GPU's steps vary far less
LEAST_ARM_MS = 250


@contextlib.contextmanager
def profiled(model, optimizer, step):
    with torch.profiler.profile():
        yield step


@contextlib.contextmanager
def recorded(model, optimizer, step):
    with tempfile.TemporaryDirectory() as folder, dplab.record(model, optimizer, folder):
        yield step


def overhead(lab, name, workload, cap, rounds, target="", peers=None):
    """The lab is judged by the median step that it reports, and a recorder by the mean that a job pays."""
    settings = {"bucket_cap_mb": cap, "warmup": WARMUP[lab.device]}
    first = lab.run(workload, steps=2, bucket_cap_mb=cap)
    steps = GRADIENT_SAMPLING * int(1 + LEAST_ARM_MS / GRADIENT_SAMPLING // first.medians["step_ms"])
    bare = partial(bare_step_ms, lab, workload, steps, average=list, bucket_cap_mb=cap)
    arms = {"in the lab": lambda: lab.run(workload, steps=steps, **settings).step_ms}
    arms |= {peer: partial(bare, around) for peer, around in (peers or {}).items()}
    times = interleaved(arms | {"bare": bare}, rounds)
    for arm in arms:
        average = statistics.median if arm == "in the lab" else statistics.mean
        ours, theirs = (list(map(average, times[own])) for own in (arm, "bare"))
        what = f"Step {arm}, {name}, {plural(len(first.buckets), 'bucket')}"
        yield compared(what, ours, "bare DDP", theirs, target * ("profiler" not in arm))


def rerun(lab, what, workload, changes, target=""):
    arm = timed(lambda: lab.run(workload, steps=1, **next(changes)))
    arm()
    return versus(what, arm, "a bare step", partial(bare_step_ms, lab, workload, 3), 4, target)


def run():
    record = {"under `record`": recorded}
    both = record | {"under torch.profiler": profiled}
    with timing_lab() as lab:
        rounds = ROUNDS[lab.device]
        for workload, cap in itertools.product(("mlp", "gpt"), (0.5, 25)):
            yield from overhead(lab, workload, workload, cap, rounds, "1.005", both if cap < 1 else record)

        bert, rounds = inputs.hugging_face("BERT"), max(rounds // 2, 4)
        for kind in ("GPT-2", "BERT", "ViT"):
            yield from overhead(lab, f"Hugging Face {kind}", inputs.hugging_face(kind), None, rounds)
        yield from overhead(lab, "2,000 tiny tensors", inputs.tiny_tensors(), None, rounds)
        yield from overhead(lab, "a step of a few ms", inputs.short_step(), 0.25, 2 * rounds, peers=both)

        for name, workload in (("mlp", "mlp"), ("gpt", "gpt"), ("BERT", bert)):
            caps = ({"bucket_cap_mb": cap} for cap in itertools.cycle((2, 5, 3, 8)))
            yield rerun(lab, f"Warm `lab.run(steps=1)`, new cap, {name}", workload, caps, "5")
        strategies = ({"strategy": name} for name in itertools.cycle(("zero3", "zero2")))
        yield rerun(lab, "Switch of FSDP's stage and one step, BERT", bert, strategies)
