"""BatchNorm over the batches of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    """torch's own on a GPU. On a CPU, where torch refuses, the equivalent below."""
    if device.type == "cuda":
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
            module.__class__ = SharedBatchNorm
    return model


class SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(_: Any, own: Tensor) -> Tensor:
        total = own.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return SumOverRanks.forward(context, gradient)


class SharedBatchNorm(nn.BatchNorm1d):
    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return nn.functional.batch_norm(
                inputs, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        across = [0, *range(2, inputs.dim())]
        own_variance, own_mean = (moment.double() for moment in torch.var_mean(inputs.float(), across, correction=0))
        own_count = inputs.numel() / inputs.shape[1]
        sums = own_count * torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean**2])
        count, total, squares = SumOverRanks.apply(sums)
        mean = total / count
        variance = squares / count - mean**2
        self._track(mean.detach(), (variance * count / (count - 1)).detach())

        per_channel = (-1, *[1] * (inputs.dim() - 2))
        scale = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        centred = inputs - mean.to(inputs.dtype).view(per_channel)
        outputs = centred * scale.to(inputs.dtype).view(per_channel)
        return outputs if self.bias is None else outputs + self.bias.to(inputs.dtype).view(per_channel)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)
