"""A training loop as users write it, with switches for their habits and their mistakes."""

import contextlib
import time

import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import dplab
from support import models


def loop(folder, *, workload=None, steps=8, accumulate=1, no_sync=True, scaler=False, evaluate=False, wrap=None,
         hook=None, after_step=None, **options):  # fmt: skip
    """A function for `lab.call`; it returns the weights. With no folder, nothing is recorded."""
    workload = workload or models.with_batch_norm()

    def train(rank, device):
        torch.manual_seed(0)
        module = workload.model()
        if wrap == "fsdp":
            for layer in module[::2]:
                fully_shard(layer)
            model = fully_shard(module)
        else:
            model = DistributedDataParallel(module, **options)
        if hook:
            model.register_comm_hook(None, hook)
        called = torch.compile(model, backend="aot_eager") if wrap == "compile" else model
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
        scale = torch.GradScaler("cpu", init_scale=4.0, enabled=bool(scaler))
        with dplab.record(called, optimizer, folder) if folder else contextlib.nullcontext():
            for step in range(steps):
                for micro in range(accumulate):
                    with model.no_sync() if no_sync and micro < accumulate - 1 else contextlib.nullcontext():
                        scale.scale(workload.loss(called, workload.data(rank, step * accumulate + micro))).backward()
                scale.step(optimizer)
                scale.update()
                optimizer.zero_grad()
                if after_step:
                    after_step(rank, step, optimizer)
                if evaluate:
                    module.eval()
                    with torch.no_grad():
                        time.sleep(0.1)
                        workload.loss(called, workload.data(rank, 0))
                    module.train()
        return {name: getattr(own, "full_tensor", own.clone)() for name, own in module.state_dict().items()}

    return train
