"""A rank's memory: as measured, and by formula."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from dplab.config.settings import Settings

if TYPE_CHECKING:
    from dplab.timeline.metadata import Parameter, RunMetadata

PARTS = ("parameters", "gradients", "buckets", "optimizer", "activations")


class Memory(msgspec.Struct, frozen=True):
    """Bytes. `buckets` is every buffer for communication, gathered weights included."""

    parameters: int = 0
    gradients: int = 0
    buckets: int = 0
    optimizer: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(msgspec.structs.astuple(self))


def partition(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """As ZeroRedundancyOptimizer shares out whole tensors: the largest first, each to the emptiest rank."""
    shares: list[list[int]] = [[] for _ in range(min(ranks, len(sizes)))]
    loads = [0] * len(shares)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        emptiest = loads.index(min(loads))
        shares[emptiest].append(index)
        loads[emptiest] += sizes[index]
    return shares


def formula(facts: "RunMetadata") -> Memory:
    """For the fullest rank. Activations have no formula: they are the run's own."""
    state = _trained(facts.parameters, facts.settings, facts.hardware.world_size, facts.moments)
    frozen, spec = facts.frozen_bytes, facts.settings.spec
    sharded = spec.stage == 3 or spec.sharder == "fsdp"
    return msgspec.structs.replace(
        state,
        parameters=state.parameters + (frozen // facts.hardware.world_size if sharded else frozen),
        buckets=state.buckets + frozen * (sharded and spec.stage == 2),
        activations=max((own.activations for own in facts.memory), default=0),
    )


def _trained(parameters: Sequence["Parameter"], settings: Settings, ranks: int, moments: int) -> Memory:
    whole = sum(parameter.nbytes for parameter in parameters)
    spec, stage = settings.spec, settings.spec.stage
    sent = sum(parameter.sent_bytes(settings, ranks) for parameter in parameters)
    if spec.sharder == "deepspeed":
        share = whole // ranks
        if stage == 3:
            return Memory(share, share, 0, moments * share)
        # It keeps a master copy of its share of the weights, and each gradient that reaches into that share.
        ends = list(itertools.accumulate(parameter.nbytes for parameter in parameters))
        edges = ((bisect_right(ends, rank * share), bisect_left(ends, (rank + 1) * share)) for rank in range(ranks))
        gradients = max(ends[last] - (ends[first - 1] if first else 0) for first, last in edges)
        return Memory(whole, gradients, 0, (moments + 1) * share)
    if spec.sharder == "fsdp":
        outside_blocks = sum(parameter.sent_bytes(settings, ranks) for parameter in parameters if parameter.block < 0)
        share = sent // ranks
        gradients = whole if settings.accumulate > settings.grad_syncs_per_step else share  # no_sync keeps them whole
        return Memory(share, gradients, sent if stage == 2 else outside_blocks, moments * share)
    stepped = whole
    if stage == 1:
        sizes = [parameter.nbytes for parameter in parameters]
        stepped = max(sum(sizes[index] for index in share) for share in partition(sizes, ranks))
    buckets = whole * (ranks + 1) if spec.has_server else whole
    if settings.gradients_in_buckets:
        buckets = 0
    if settings.gradient_dtype:
        buckets += sent
    return Memory(whole, whole, buckets, moments * stepped)
