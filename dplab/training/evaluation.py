"""What training over epochs adds to the steps: held-out evaluation, and the norms behind the noise scale."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from dplab.config.settings import Settings
from dplab.errors import Refusal
from dplab.tracing.progress import RankProgress
from dplab.tracing.tracer import Observer, StepTracer
from dplab.training.batches import to_device
from dplab.training.job import Job
from dplab.training.step import autocast

_LEAST_EVALUATION_BATCH = 64


def evaluate(job: Job, model: nn.Module, settings: Settings, progress: RankProgress) -> dict[str, float]:
    """Each held-out sample counts once: DistributedSampler would repeat some, to even the ranks out."""
    workload, rank, ranks = job.workload, dist.get_rank(), dist.get_world_size()
    count, size = len(workload.test_data), max(job.batches.size, _LEAST_EVALUATION_BATCH)
    own = range(rank, count, ranks)
    # A forward may communicate, so a rank that has run out goes on with a sample that weighs nothing.
    shares = [own[first : first + size] for first in range(0, math.ceil(count / ranks), size)]
    loader = DataLoader(
        workload.test_data,
        batch_sampler=[list(share) or [0] for share in shares],
        collate_fn=job.batches.loader.collate_fn if job.batches.loader else None,
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
    )
    modes = {module: module.training for module in job.module.modules()}
    job.module.eval()
    sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=job.device))
    counts = Counter[str]()
    with torch.no_grad(), autocast(job.device, settings):
        for share, batch in zip(shares, loader, strict=True):
            progress.enter("evaluation")
            batch = to_device(batch, job.device)
            values = {
                "loss": workload.loss(model, batch),
                **(workload.metrics(model, batch) if workload.metrics else {}),
            }
            for name, value in values.items():
                if (mean := torch.as_tensor(value)).numel() != 1:
                    raise Refusal(f"The metric {name!r} has shape {list(mean.shape)}; return its mean over the batch.")
                if share:
                    sums[name] += mean.double().squeeze() * len(share)
                    counts[name] += len(share)
    for module, training in modes.items():
        module.training = training
    # By name: ranks may give their metrics in another order, or some of them only for some batches.
    parts: list[Any] = [None] * ranks
    dist.all_gather_object(parts, {name: (total.item(), counts[name]) for name, total in sums.items()})
    by_name = defaultdict(list)
    for part in parts:
        for name, total_and_count in part.items():
            by_name[name].append(total_and_count)
    return {name: sum(total for total, _ in own) / sum(n for _, n in own) for name, own in by_name.items()}


class Norms(Observer):
    """The squared norms of this rank's gradient and of the average, taken from the buckets as they pass."""

    def __init__(self, job: Job, tracer: StepTracer) -> None:
        self._parameters, self._tracer = job.parameters, tracer
        self._own: list[Tensor] = []

    @staticmethod
    def available(job: Job, settings: Settings) -> bool:
        changed = settings.gradient_dtype or settings.powersgd_rank or settings.autocast == "fp16"
        changed = changed or settings.split_embeddings
        sparse = any(parameter.sparse for parameter in job.description.parameters)
        independent = dist.get_world_size() > 1 and settings.distributed_sampler and settings.grad_syncs_per_step == 1
        return settings.spec.sees_whole_gradients and independent and not changed and not sparse

    def on_bucket(self, bucket: Tensor) -> None:
        # A bucket holds the gradient already divided by the number of ranks.
        self._own.append(torch.linalg.vector_norm(bucket).float() * dist.get_world_size())

    def on_phase(self, phase: str) -> None:
        if phase in ("clip", "optimizer") and self._own:
            averaged = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
            norms = torch.stack([torch.stack(self._own).norm(), averaged.float()]).square()
            self._tracer.step.norms = norms.to("cpu", non_blocking=True)
            self._own = []
