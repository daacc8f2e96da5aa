"""torchrun --nproc-per-node 2 plain_loop.py"""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dplab

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)

dataset = TensorDataset(torch.randn(8192, 256), torch.randn(8192, 256))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=256, sampler=sampler)
net = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(12)))
model = nn.parallel.DistributedDataParallel(net.to(device))
optimizer = torch.optim.AdamW(model.parameters())

with dplab.record(model, optimizer, "runs/mine"):
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for index, (inputs, targets) in enumerate(loader):
            stepping = index % 2 == 1
            with nullcontext() if stepping else model.no_sync():
                (nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)) / 2).backward()
            if stepping:
                optimizer.step()
                optimizer.zero_grad()

dist.destroy_process_group()
