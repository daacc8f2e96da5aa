"""All-reducing only the rows of an embedding that were looked up.

An embedding is the first layer, so its gradient comes last, and no cap can split it. But that gradient is a sum. The
part from a tied output head is dense, and is ready first. The part from the lookups is ready last, and is zero
outside the batch's rows. So:

1. Lookups read a stand-in for the weight. DDP sees only the head's part, and sends it while backward goes on.
   An untied table has no such part, and DDP is told to ignore it.
2. After forward, the ranks agree on the rows that any of them has looked up.
3. After backward, they average those rows, and add them to the gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Table:
    def __init__(self, name: str, weight: nn.Parameter, looked_up: Tensor, *, tied: bool) -> None:
        self.name, self.weight, self.tied = name, weight, tied
        self.looked_up = looked_up  # 1 for each row, since the last all-reduce
        self.used_whole = False  # it is untied, and forward also uses it in some other way
        self.gradient: Tensor | None = None  # of the lookups in this backward

    def stand_in(self) -> Tensor:
        """It shares the weight's memory, and has a gradient of its own."""
        stand_in = self.weight.detach().requires_grad_()
        stand_in.register_post_accumulate_grad_hook(self._collect)
        return stand_in

    def _collect(self, stand_in: Tensor) -> None:
        self.gradient, stand_in.grad = _sum(self.gradient, stand_in.grad), None

    def keep_locally(self) -> None:
        self.weight.grad, self.gradient = _sum(self.weight.grad, self.gradient), None

    def take_rows(self, rows: Tensor) -> Tensor:
        """This rank's share of them. An untied table's includes earlier micro-batches, which DDP does not average."""
        if not self.tied:
            self.keep_locally()
        own, self.gradient = self.gradient if self.tied else self.weight.grad, None
        return self.weight.new_zeros(len(rows), self.weight.shape[1]) if own is None else own.index_select(0, rows)

    def put_rows(self, rows: Tensor, mean: Tensor) -> None:
        if len(rows):
            gradient = self.weight.grad = (
                torch.zeros_like(self.weight) if self.weight.grad is None else self.weight.grad
            )
            (gradient.index_add_ if self.tied else gradient.index_copy_)(0, rows, mean.to(gradient).view(len(rows), -1))


def _sum(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None else total if part is None else total.add_(part)


class RowExchange:
    """All tables share its two all-reduces: a byte for each row, and then the rows."""

    def __init__(self, weights: dict[str, nn.Parameter], tied: set[str], group: dist.ProcessGroup) -> None:
        self._group, self._device = group, next(iter(weights.values())).device
        self._sizes = [len(weight) for weight in weights.values()]
        self._looked_up = torch.zeros(sum(self._sizes), dtype=torch.uint8, device=self._device)
        self.tables = [
            Table(name, weight, looked_up, tied=name in tied)
            for (name, weight), looked_up in zip(weights.items(), self._looked_up.split(self._sizes), strict=True)
        ]
        self._streams: Any = torch.get_device_module(self._device)
        self._side = self._streams.Stream(self._device)
        self._agreement: tuple[Tensor, dist.Work] | None = None
        self._rows: list[Tensor] | None = None
        for table in self.tables:
            if not table.tied:  # DDP copies only the weights that it knows
                dist.broadcast(table.weight.detach(), group=group, group_src=0)

    @property
    def is_due(self) -> bool:
        """Whether the next backward averages the rows."""
        return self._agreement is not None

    def catch_up(self) -> None:
        """After each lookup. The agreement then waits for the lookups on a GPU, and not for the rest of forward."""
        self._side.wait_stream(self._streams.current_stream(self._device))

    def agree_on_rows(self) -> None:
        with self._streams.stream(self._side):
            anywhere = self._looked_up.clone()
            for table, own in zip(self.tables, anywhere.split(self._sizes), strict=True):
                if table.used_whole:
                    own.fill_(1)
            self._agreement = anywhere, dist.all_reduce(anywhere, dist.ReduceOp.MAX, self._group, async_op=True)
            # Counting rows makes the host wait. A GPU still has all of forward to run, so now it costs nothing.
            self._rows = None if self._device.type == "cpu" else self._agreed_rows()
        self._streams.current_stream(self._device).wait_stream(self._side)

    def _agreed_rows(self) -> list[Tensor]:
        assert self._agreement
        anywhere, work = self._agreement
        work.wait()
        return [own.nonzero().flatten() for own in anywhere.split(self._sizes)]

    def send_rows(self) -> None:
        self._rows = self._rows or self._agreed_rows()
        parts = [table.take_rows(rows).flatten() for table, rows in zip(self.tables, self._rows, strict=True)]
        flat = torch.cat(parts).div_(self._group.size())
        self._means = flat.split([len(part) for part in parts])
        self._work = dist.all_reduce(flat, group=self._group, async_op=True)

    def add_rows(self) -> None:
        """After DDP has put its own averages into the gradients."""
        assert self._rows
        self._work.wait()
        for table, rows, mean in zip(self.tables, self._rows, self._means, strict=True):
            table.put_rows(rows, mean)
        self._looked_up.zero_()
        self._agreement, self._means = None, ()
