"""Under `traceml run`: blocks of steps with and without its `trace_step`, in turn. Its sampler runs beside both."""

import contextlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import traceml_ai
from support import bare

from benchmarks import inputs

BLOCK = 200

if __name__ == "__main__":
    traceml_ai.init()
    dist.init_process_group("gloo")
    model, step, _ = bare.trainer(
        inputs.tiny(int(sys.argv[2])), 0, torch.device("cpu"), bucket_cap_mb=inputs.TINY_CAP_MB
    )
    times = {False: [], True: []}
    for traced in [True, False] * 21:
        start = time.perf_counter()
        for _ in range(BLOCK):
            with traceml_ai.trace_step(model) if traced else contextlib.nullcontext():
                step()
        times[traced].append((time.perf_counter() - start) * 1e3 / BLOCK)
    Path(sys.argv[1]).write_text(json.dumps([times[True][1:], times[False][1:]]))
    dist.destroy_process_group()
