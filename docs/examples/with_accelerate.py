"""torchrun --nproc-per-node 2 with_accelerate.py, or accelerate launch with_accelerate.py"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dplab

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
torch.manual_seed(0)

loader = DataLoader(TensorDataset(torch.randn(8192, 256), torch.randn(8192, 256)), batch_size=256, shuffle=True)
net = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(12)))
model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)

with dplab.record(model, optimizer, "runs/mine"):
    for _ in range(2):
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()

accelerator.end_training()
