"""Under `traceml run`: steps with and without its `trace_step`, in turn. Its sampler runs beside both."""

import contextlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import traceml_ai
from support import bare

from dplab import workloads

if __name__ == "__main__":
    traceml_ai.init()
    dist.init_process_group("gloo")
    model, step, _ = bare.trainer(workloads.create("mlp"), dist.get_rank(), torch.device("cpu"), bucket_cap_mb=25)
    times = {False: [], True: []}
    for index in range(310):
        start = time.perf_counter()
        with traceml_ai.trace_step(model) if index % 2 else contextlib.nullcontext():
            step()
        times[bool(index % 2)].append((time.perf_counter() - start) * 1e3)
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps([times[True][5:], times[False][5:]]))
    dist.destroy_process_group()
