"""Small workloads, and the single-process training that they are held to."""

import dataclasses
import time

import torch
from torch import nn

import dplab


def regression_batch(rank, index, width=16):
    generator = torch.Generator().manual_seed(100 * index + rank)
    return torch.randn(8, width, generator=generator), torch.randn(8, width, generator=generator)


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]).to(batch[1].dtype), batch[1])


def layers(count=4, width=16):
    return nn.Sequential(*(module for _ in range(count) for module in (nn.Linear(width, width), nn.Tanh())))


def small(**changes):
    return dataclasses.replace(dplab.Workload(layers, regression_batch, mse), **changes)


def wide(count=8, width=384, **changes):
    """Layers of 576 KiB."""
    data = lambda rank, index: regression_batch(rank, index, width)  # noqa: E731
    return small(**{"model": lambda: layers(count, width), "data": data} | changes)


def with_slow_backward(workload=None, layers_of=lambda net: net[1::2]):
    """Each layer sleeps in backward, so small buckets overlap with it on any machine."""
    workload = workload or wide()

    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda _, value: value.clone())
        backward = staticmethod(lambda _, gradient: (time.sleep(0.015), gradient)[1])

    def model():
        for layer in layers_of(net := workload.model()):
            layer.register_forward_hook(lambda _, __, output: Slow.apply(output))
        return net

    return dataclasses.replace(workload, model=model)


def with_batch_norm():
    return small(model=lambda: nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), layers()))


class Tied(nn.Module):
    def __init__(self, vocabulary=50, width=16, tied=True):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3)))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def tied(vocabulary=50, width=16, tied=True):
    def data(rank, index):
        return torch.randint(vocabulary, (2, 8), generator=torch.Generator().manual_seed(100 * index + rank)).unbind()

    return dplab.Workload(
        model=lambda: Tied(vocabulary, width, tied),
        data=data,
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4),
    )


def with_lora():
    def model():
        import peft

        return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=r"blocks\.[12]\.0"), Tied())

    return dataclasses.replace(tied(), model=model)


def train_alone(workload, world_size, steps, accumulate=1, max_grad_norm=None, seed=0):
    """One process, on the batches of all ranks and micro-batches joined. Returns weights and losses."""
    torch.manual_seed(seed)
    model = workload.model()
    optimizer = (workload.optimizer or torch.optim.AdamW)(model.parameters())
    losses = []
    for step in range(steps):
        parts = [workload.data(rank, step * accumulate + i) for rank in range(world_size) for i in range(accumulate)]
        loss = workload.loss(model, [torch.cat(column) for column in zip(*parts, strict=True)])
        loss.backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses
