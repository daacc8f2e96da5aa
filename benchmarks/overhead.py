"""What the instrument adds to a step, and what a warm rerun costs."""

import contextlib
import itertools
from functools import partial

import torch

import dplab
from benchmarks.harness import bare_step_ms, compared, interleaved, timed

ROUNDS = 30
STEPS = 8


@contextlib.contextmanager
def profiled(step):
    with torch.profiler.profile():
        yield step


def run():
    with dplab.Lab() as lab:
        for workload, cap in (("mlp", 0.5), ("mlp", 25), ("gpt", 0.5), ("gpt", 25)):
            bare = partial(bare_step_ms, lab, workload, STEPS, bucket_cap_mb=cap)

            def ours(workload=workload, cap=cap):
                return lab.run(workload, steps=STEPS, bucket_cap_mb=cap).medians["step_ms"]

            arms = {"dplab": ours, "bare": bare} | ({"profiler": partial(bare, profiled)} if cap == 25 else {})
            times = interleaved(arms, ROUNDS if workload == "mlp" else ROUNDS // 2)
            what = f"{workload}, cap {cap} MiB"
            yield compared(f"Instrumented step, {what}", times["dplab"], "bare DDP", times["bare"], "1.005")
            if "profiler" in times:
                yield compared(f"Step under torch.profiler, {what}", times["profiler"], "bare DDP", times["bare"])

        for workload in ("mlp", "gpt"):
            caps = itertools.cycle((2, 5, 3, 8))
            rerun = timed(lambda workload=workload, caps=caps: lab.run(workload, steps=1, bucket_cap_mb=next(caps)))
            times = interleaved({"dplab": rerun, "bare": partial(bare_step_ms, lab, workload, 3, bucket_cap_mb=4)}, 8)
            yield compared(
                f"Warm `lab.run(steps=1)`, new cap, {workload}", times["dplab"], "a bare step", times["bare"], "5"
            )
