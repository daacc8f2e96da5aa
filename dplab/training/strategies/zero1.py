"""ZeRO stage 1: DDP, with each rank stepping only its share of the tensors and broadcasting the result."""

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from dplab.errors import Refusal
from dplab.training.optimizers import arguments_of
from dplab.training.strategies.base import by_dtype
from dplab.training.strategies.ddp import TorchDDP


class Zero1(TorchDDP):
    optimizer: ZeroRedundancyOptimizer
    takes_sparse_gradients = False

    def make_optimizer(self) -> torch.optim.Optimizer:
        if len(by_dtype(self.parameters)) > 1:
            raise Refusal("ZeroRedundancyOptimizer needs parameters of one dtype; cast the model, or use 'ddp'.")
        whole = self.job.new_optimizer(self.parameters)  # it has no state before its first step
        defaults = arguments_of(whole)
        # With bucket views there is one broadcast for each rank, and not one for each tensor.
        return ZeroRedundancyOptimizer(whole.param_groups, type(whole), parameters_as_bucket_view=True, **defaults)

    def stepping_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer.optim
