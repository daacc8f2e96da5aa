"""Horovod's pattern: the model is left alone, and a wrapper around the optimizer averages the gradients.

Horovod fuses whatever is ready in each cycle of a timer. Here gradients are fused in their order of arrival
up to the cap, so that runs repeat. That order must be the same on all ranks.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.config.settings import Settings
from dplab.costs import buckets
from dplab.training.comm_context import CommContext
from dplab.training.job import Job
from dplab.training.strategies.base import MissingGradients, Strategy, flatten, gradients_of, unflatten


class DistributedOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], comm: CommContext, limits: list[int]
    ) -> None:
        self.optimizer, self.comm, self.limits = optimizer, comm, limits
        self.accumulating = False
        self.fused: list[list[Tensor]] = []  # as in the latest step
        self._assigner = buckets.BucketAssigner[Tensor](limits)
        self._flying: list[tuple[list[Tensor], Tensor, dist.Work]] = []
        self.hooks = [parameter.register_post_accumulate_grad_hook(self.on_gradient) for parameter in parameters]

    def on_gradient(self, parameter: Tensor) -> None:
        if not self.accumulating and (full := self._assigner.add(parameter, parameter.dtype, parameter.nbytes)):
            self.fuse(full)

    def fuse(self, parameters: list[Tensor]) -> None:
        flat = flatten(gradients_of(parameters)).div_(self.comm.world_size)
        self._flying.append((parameters, flat, dist.all_reduce(flat, async_op=True)))

    def synchronize(self) -> None:
        """`step` calls it; call it earlier to clip the averaged gradients."""
        for parameters in self._assigner.unfilled():
            self.fuse(parameters)
        self._assigner = buckets.BucketAssigner(self.limits)
        if self._flying:
            self.fused = [parameters for parameters, _, _ in self._flying]
        if sum(map(len, self.fused)) < len(self.hooks):
            raise MissingGradients
        for parameters, flat, work in self._flying:
            work.wait()
            unflatten(flat, into=gradients_of(parameters))
        self._flying.clear()

    def step(self, scaler: torch.GradScaler) -> None:
        self.synchronize()
        scaler.step(self.optimizer)


class HorovodStyle(Strategy):
    def __init__(self, job: Job, comm: CommContext, settings: Settings) -> None:
        super().__init__(job, comm, settings)
        self.distributed = DistributedOptimizer(self.optimizer, self.parameters, comm, buckets.limits(settings))

    def backward(self, loss: Tensor) -> None:
        self.distributed.accumulating = not self.syncing
        loss.backward()

    def finish_reducing(self) -> None:
        gradients_of(self.parameters)
        self.distributed.synchronize()

    def step(self, scaler: torch.GradScaler) -> None:
        self.distributed.step(scaler)
        scaler.update()
        self.clear_gradients()

    def buckets(self) -> Sequence[Sequence[Tensor]]:
        return self.distributed.fused

    def close(self) -> None:
        for hook in self.distributed.hooks:
            hook.remove()
