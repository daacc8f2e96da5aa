"""What the instrument adds to a step, and what a warm rerun costs."""

import contextlib
import itertools
import tempfile
from functools import partial

import torch

import dplab
from benchmarks.harness import bare_step_ms, compared, interleaved, timed

ROUNDS = 24
STEPS = 8


@contextlib.contextmanager
def profiled(model, optimizer, step):
    with torch.profiler.profile():
        yield step


@contextlib.contextmanager
def recorded(model, optimizer, step):
    with tempfile.TemporaryDirectory() as folder, dplab.record(model, optimizer, folder):
        yield step


def run():
    with dplab.Lab() as lab:
        for workload, cap in (("mlp", 0.5), ("mlp", 25), ("gpt", 0.5), ("gpt", 25)):
            bare = partial(bare_step_ms, lab, workload, STEPS, bucket_cap_mb=cap)

            def ours(workload=workload, cap=cap):
                return lab.run(workload, steps=STEPS, bucket_cap_mb=cap).medians["step_ms"]

            arms = {"in the lab": ours, "under `record`": partial(bare, recorded), "bare": bare}
            arms |= {"under torch.profiler": partial(bare, profiled)} if cap < 1 else {}
            times = interleaved(arms, ROUNDS if workload == "mlp" else ROUNDS // 2)
            for name in list(arms):
                if name != "bare":
                    target = "1.005" * ("profiler" not in name)
                    yield compared(
                        f"Step {name}, {workload}, cap {cap} MiB", times[name], "bare DDP", times["bare"], target
                    )

        for workload in ("mlp", "gpt"):
            caps = itertools.cycle((2, 5, 3, 8))
            rerun = timed(lambda workload=workload, caps=caps: lab.run(workload, steps=1, bucket_cap_mb=next(caps)))
            times = interleaved({"dplab": rerun, "bare": partial(bare_step_ms, lab, workload, 3, bucket_cap_mb=4)}, 8)
            yield compared(
                f"Warm `lab.run(steps=1)`, new cap, {workload}", times["dplab"], "a bare step", times["bare"], "5"
            )
