"""DDP's idea in one page: send each bucket as soon as backward has filled it."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dplab.costs import buckets
from dplab.training.strategies import all_reduce
from dplab.training.strategies.base import MissingGradients, Strategy, views


class Bucket:
    """One flat tensor, with a slot for each parameter's gradient."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.flat = parameters[0].new_empty(sum(parameter.numel() for parameter in parameters))
        self.slots = views(self.flat, like=parameters)
        self.missing = len(parameters)


class Bucketed(Strategy):
    def wrap(self, module: nn.Module) -> nn.Module:
        # Backward reaches the layers in about the reverse of the order of their definition.
        backwards = range(len(self.parameters))[::-1]
        layout = buckets.cut(self.job.description.parameters, backwards, buckets.limits(self.settings))
        self._buckets = [Bucket([self.parameters[index] for index in members]) for members in layout]
        self._launched: list[dist.Work] = []
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self.on_gradient, bucket, slot))
            for bucket in self._buckets
            for parameter, slot in zip(bucket.parameters, bucket.slots, strict=True)
        ]
        return module

    def on_gradient(self, bucket: Bucket, slot: Tensor, parameter: Tensor) -> None:
        if not self.syncing:  # no_sync: gradients only add up
            return
        assert parameter.grad is not None
        # Dividing first makes the all-reduce's sum a mean. The slot then is the gradient: no copy back.
        parameter.grad = torch.mul(parameter.grad, 1 / self.comm.world_size, out=slot)
        bucket.missing -= 1
        # All ranks must launch in the same order, so a full bucket waits for those before it.
        while len(self._launched) < len(self._buckets) and not self._buckets[len(self._launched)].missing:
            self._launched.append(self.launch(self._buckets[len(self._launched)].flat))

    def launch(self, flat: Tensor) -> dist.Work:
        if self.settings.all_reduce == "backend":
            return dist.all_reduce(flat, async_op=True)
        return self.comm.in_background(flat, partial(getattr(all_reduce, self.settings.all_reduce), flat, self.comm))

    def finish_reducing(self) -> None:
        if len(self._launched) < len(self._buckets):
            raise MissingGradients
        for bucket, work in zip(self._buckets, self._launched, strict=True):
            work.wait()
            bucket.missing = len(bucket.parameters)
        self._launched.clear()

    def buckets(self) -> Sequence[Sequence[Tensor]]:
        return [bucket.parameters for bucket in self._buckets]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
