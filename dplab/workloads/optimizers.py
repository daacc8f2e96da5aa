"""Layer-wise optimizers for large batches, as their papers give them.

Each scales a tensor's update by the ratio of the tensor's norm to the update's. That needs whole tensors,
so they suit every strategy but those that shard the gradients.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _trust(weight_norm: Tensor, update_norm: Tensor, coefficient: float = 1.0) -> Tensor:
    """1 where either norm is 0, or a tensor that starts at 0 would stay there."""
    return torch.where((weight_norm > 0) & (update_norm > 0), coefficient * weight_norm / update_norm, 1.0)


class _LayerWise(torch.optim.Optimizer):
    needs_whole_tensors = True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight -= self.update(weight, weight.grad, self.state[weight], group)

    def update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        raise NotImplementedError


class Lars(_LayerWise):
    """You, Gitman and Ginsburg 2017, algorithm 1."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float = 1e-3,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust})

    def update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        decay, norm = group["weight_decay"], weight.norm()
        rate = group["lr"] * _trust(norm, gradient.norm() + decay * norm, group["trust"])
        velocity = state.setdefault("velocity", torch.zeros_like(weight))
        return velocity.mul_(group["momentum"]).add_(rate * (gradient + decay * weight))


class Lamb(_LayerWise):
    """You et al. 2020, algorithm 2, with the identity as its scaling function."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        if not state:
            state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state["step"] += 1
        first, second = group["betas"]
        mean = state["mean"].lerp_(gradient, 1 - first) / (1 - first ** state["step"])
        square = state["square"].lerp_(gradient.square(), 1 - second) / (1 - second ** state["step"])
        direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        return group["lr"] * _trust(weight.norm(), direction.norm()) * direction
