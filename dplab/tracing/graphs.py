"""Reading autograd's graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dplab.timeline.lookups import Lookups
from dplab.tracing import torch_private


def nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    unvisited: list[Any] = list(seen := {own.grad_fn for own in outputs if own.grad_fn})
    while unvisited:
        yield (node := unvisited.pop())
        unvisited += (new := {own for own, _ in node.next_functions if own and own not in seen})
        seen |= new


def leaves(outputs: Iterable[Tensor]) -> set[int]:
    """The ids of the tensors that would get a gradient."""
    return {id(node.variable) for node in nodes(outputs) if hasattr(node, "variable")}


class TableUses(NamedTuple):
    parameter: int
    rows: int
    indices: list[Tensor]  # of each lookup; from a GPU, valid once the step has ended there
    others: list[str]

    def counted(self) -> Lookups:
        indices = torch.cat([own.flatten().long() for own in self.indices] or [torch.zeros(0, dtype=torch.long)])
        if indices.is_meta:
            return Lookups.evenly_spread(self.parameter, self.rows, len(indices), dense=bool(self.others))
        counts = indices.unique(return_counts=True)[1]
        return Lookups(self.parameter, len(counts), int((counts == 1).sum()), bool(self.others))


def uses_of_tables(loss: Tensor, tables: Sequence[tuple[int, Tensor]]) -> list[TableUses]:
    """`tables` holds each with its number. Empty if the graph hides its lookups, as a compiled one does."""

    def memory(weight: Tensor) -> tuple[int, int]:  # which a stand-in for it shares
        return torch_private.storage_of(weight)[0], int(weight.storage_offset())

    uses = {memory(weight): TableUses(number, len(weight), [], []) for number, weight in tables}
    for node in nodes([loss] if uses else []):
        for following, _ in node.next_functions:
            if hasattr(following, "variable") and (own := uses.get(memory(following.variable))):
                if (indices := torch_private.indices_of_lookup(node)) is None:
                    own.others.append(node.name())
                else:
                    own.indices.append(indices if indices.is_meta else indices.to("cpu", non_blocking=True, copy=True))
    return list(uses.values()) if any(own.indices for own in uses.values()) else []
