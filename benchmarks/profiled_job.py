"""The usual way to see one bucket size: torchrun ... profiled_job.py WORKLOAD CAP [TRACE_FOLDER]"""

import os
import sys

import torch
import torch.distributed as dist
from support import bare

from dplab import workloads

if __name__ == "__main__":
    name, cap, *folder = sys.argv[1:]
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["WORLD_SIZE"]) else "gloo")
    _, step, _ = bare.trainer(workloads.create(name, device.type), dist.get_rank(), device, bucket_cap_mb=float(cap))
    if folder:
        # HTA drops the last step, so two are the fewest.
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=2)
        saving = torch.profiler.tensorboard_trace_handler(folder[0])
        with torch.profiler.profile(schedule=schedule, on_trace_ready=saving, record_shapes=True) as profile:
            for _ in range(4):
                step()
                profile.step()
    else:
        for _ in range(3):
            step()
    dist.destroy_process_group()
