"""The pattern of nn.DataParallel: all gradients go to rank 0, which steps and sends the weights back.

Its link carries 2(N-1) times the model in every step.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.training.strategies.base import Strategy, flatten, gradients_of, unflatten


class ParameterServer(Strategy):
    _inboxes: list[Tensor]

    @property
    def is_server(self) -> bool:
        return self.comm.rank == 0

    def finish_reducing(self) -> None:
        self._inboxes = []
        for parameters in self.buckets():  # one for each dtype
            gradients = gradients_of(parameters)
            own = flatten(gradients)
            if self.is_server:
                self._inboxes.append(inbox := own.new_empty(self.comm.world_size, len(own)))
                dist.gather(own, list(inbox), dst=0)
                unflatten(torch.mean(inbox, 0, out=own), into=gradients)
            else:
                dist.gather(own, dst=0)

    def clip(self, max_norm: float) -> None:
        if self.is_server:
            super().clip(max_norm)

    def step(self, scaler: torch.GradScaler) -> None:
        if self.is_server:
            self.optimizer.step()
        self.clear_gradients()
        self._inboxes = []
        for parameters in self.buckets():
            weights = flatten(parameters)
            received = torch.empty_like(weights)
            dist.scatter(received, [weights] * self.comm.world_size if self.is_server else None, src=0)
            unflatten(received, into=parameters)

    def buffers(self) -> Iterable[Tensor]:
        return self._inboxes
