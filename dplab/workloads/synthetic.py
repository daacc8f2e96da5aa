"""Random data that costs little to draw, and that a model can neither memorise nor fit exactly."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_INPUT_POOL = 4


def skewed_labels(rank: int, index: int, shape: tuple[int, ...], classes: int) -> Tensor:
    """Low labels are the commonest, so the loss falls at first."""
    generator = torch.Generator().manual_seed(index * 1024 + rank)
    return (torch.rand(shape, generator=generator) ** 4 * classes).long().clamp_(max=classes - 1)


def classification(shape: tuple[int, ...], classes: int, gpu: bool) -> Callable[[int, int], tuple[Tensor, Tensor]]:
    pools: dict[int, Tensor] = {}

    def batch(rank: int, index: int) -> tuple[Tensor, Tensor]:
        if rank not in pools:  # drawn in the first step
            drawn = torch.randn(_INPUT_POOL, *shape, generator=torch.Generator().manual_seed(rank))
            pools[rank] = drawn.pin_memory() if gpu and torch.cuda.is_initialized() else drawn
        return pools[rank][index % _INPUT_POOL], skewed_labels(rank, index, shape[:1], classes)

    return batch


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def adamw(parameters: list[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=3e-4, fused=True)
