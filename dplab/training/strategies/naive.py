"""The whole backward, then the all-reduce, then the optimizer. Nothing overlaps."""

import torch.distributed as dist

from dplab.training.strategies.base import Strategy, flatten, gradients_of, unflatten


class Naive(Strategy):
    def finish_reducing(self) -> None:
        for parameters in self.buckets():  # one for each dtype
            gradients = gradients_of(parameters)
            flat = flatten(gradients).div_(self.comm.world_size)
            dist.all_reduce(flat)
            unflatten(flat, into=gradients)
