"""Running a workload as one rank of a job that torchrun has started."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from dplab import workloads
from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.recording.writer import RankWriter
from dplab.runtime.protocol import Train
from dplab.runtime.shared_state import SharedState
from dplab.runtime.worker.rank_context import RankContext
from dplab.runtime.worker.trainer import Trainer
from dplab.tracing.instruments import hardware_of_this_job
from dplab.training.job import Job


def join_launched_job(device_type: str | None, shared: SharedState, store: dist.Store | None = None) -> RankContext:
    device = torch.device("cpu")
    if (device_type or ("cuda" if torch.cuda.is_available() else "cpu")) == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        device_id=device if device.type == "cuda" else None,
    )
    return RankContext(device, dist.get_backend(), shared, rank=0, world_size=1)


def run_as_rank(workload: Workload | str, settings: Settings, folder: Path, device_type: str | None) -> None:
    workloads.check(workload)
    if settings.link:
        raise ValueError("A link is emulated only in a Lab; under torchrun leave it out, and the real one is measured.")
    context = join_launched_job(device_type, SharedState())
    device, backend = context.device, context.backend
    job = Job(workload, settings, device)
    writer = RankWriter(folder, job.description.facts(hardware_of_this_job(device, backend), settings, has_loss=True))
    writer.pair()
    Trainer(context, job, Train(settings), lambda message: writer.write([message])).run()
    writer.close()
    dist.barrier()  # so that rank 0 finds every file complete
    dist.destroy_process_group()
