"""Two ways to sum a tensor over N ranks, written out over send and receive."""

import torch
from torch import Tensor

from dplab.training.comm_context import CommContext


def ring(flat: Tensor, comm: CommContext) -> None:
    """2(N-1) hops of 1/N each: the fewest bytes, and a latency that grows with N."""
    rank, size = comm.rank, comm.world_size
    right, left = (rank + 1) % size, (rank - 1) % size
    chunks = flat.tensor_split(size)
    # Reduce-scatter: each chunk goes once around, and every rank adds its own on the way.
    for hop in range(size - 1):
        outgoing, growing = chunks[(rank - hop) % size], chunks[(rank - hop - 1) % size]
        incoming = torch.empty_like(growing)
        comm.hop(send=(outgoing, right), receive=(incoming, left))
        growing += incoming
    # All-gather: each finished chunk goes around again.
    for hop in range(size - 1):
        comm.hop(send=(chunks[(rank + 1 - hop) % size], right), receive=(chunks[(rank - hop) % size], left))


def tree(flat: Tensor, comm: CommContext) -> None:
    """2 log2(N) hops of the whole tensor: few hops, which suits small tensors."""
    rank, size = comm.rank, comm.world_size
    gaps = [2**level for level in range((size - 1).bit_length())]

    def has_parent(gap: int) -> bool:
        return rank % (2 * gap) == gap

    def has_child(gap: int) -> bool:
        return rank % (2 * gap) == 0 and rank + gap < size

    for gap in gaps:  # sums flow up to rank 0
        incoming = torch.empty_like(flat) if has_child(gap) else None
        comm.hop(
            send=(flat, rank - gap) if has_parent(gap) else None,
            receive=None if incoming is None else (incoming, rank + gap),
        )
        if incoming is not None:
            flat += incoming
    for gap in reversed(gaps):  # and the total flows back down
        comm.hop(
            send=(flat, rank + gap) if has_child(gap) else None,
            receive=(flat, rank - gap) if has_parent(gap) else None,
        )
