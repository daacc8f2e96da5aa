"""torch's rule for cutting gradients into buckets. test_bucket_rule.py holds it to real DDP."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from dplab.units import MIB

if TYPE_CHECKING:
    from dplab.config.settings import Settings
    from dplab.timeline.metadata import Parameter
    from dplab.timeline.metrics import Floats

Layout = tuple[tuple[int, ...], ...]


def limits(settings: Settings) -> list[int]:
    """Bytes at which each bucket closes; the last limit repeats."""
    return [int(cap * MIB) for cap in settings.caps_mb]


def layout(parameters: Sequence[Parameter], ready_order: Sequence[int], settings: Settings) -> Layout:
    """The steady buckets in launch order, as indices into `parameters`."""
    if not settings.can_change_buckets:  # one for each dtype
        dtypes = dict.fromkeys(parameter.dtype for parameter in parameters)
        return tuple(tuple(i for i, parameter in enumerate(parameters) if parameter.dtype == dtype) for dtype in dtypes)
    if settings.spec.bucket_order == "reverse":
        return tuple(cut(parameters, range(len(parameters))[::-1], limits(settings)))
    if settings.rebuilds_buckets or settings.spec.bucket_order == "arrival":
        return tuple(cut(parameters, ready_order, limits(settings)))
    return tuple(sorted(cut(parameters, sorted(ready_order), limits(settings)), reverse=True))


class BucketAssigner[Member]:
    """A tensor is added first, and its bucket closes if it has then reached the limit.

    Each dtype fills buckets of its own and has its own place in the limits.
    """

    def __init__(self, limits: Sequence[int]) -> None:
        self._limits = limits
        self._open: dict[Hashable, list[Member]] = {}
        self._room: dict[Hashable, int] = {}
        self._closed = Counter[Hashable]()

    def add(self, member: Member, dtype: Hashable, nbytes: int) -> list[Member] | None:
        """The bucket that this closes, if any."""
        bucket = self._open.setdefault(dtype, [])
        if not bucket:
            self._room[dtype] = self._limits[min(self._closed[dtype], len(self._limits) - 1)]
        bucket.append(member)
        self._room[dtype] -= nbytes
        if self._room[dtype] > 0:
            return None
        self._open[dtype] = []
        self._closed[dtype] += 1
        return bucket

    def unfilled(self) -> list[list[Member]]:
        # torch takes them from a hash map, which yields the dtype seen last first.
        return [bucket for bucket in reversed(self._open.values()) if bucket]


def cut(parameters: Sequence[Parameter], order: Sequence[int], limits: Sequence[int]) -> list[tuple[int, ...]]:
    assigner, closed = BucketAssigner[int](limits), []
    for index in order:
        parameter = parameters[index]
        if bucket := [index] if parameter.sparse else assigner.add(index, parameter.dtype, parameter.nbytes):
            closed.append(bucket)
    return [tuple(bucket) for bucket in closed + assigner.unfilled()]


def caps_for(nbytes: Floats, ends: Sequence[int]) -> tuple[float, ...]:
    """The roundest caps at which torch closes its buckets after exactly these tensors."""
    caps = []
    for first, end in zip([0, *ends], ends, strict=False):
        full = float(nbytes[first:end].sum())
        for digits in range(21):  # 20 decimals give any whole number of bytes exactly
            cap = math.floor(full / MIB * 10**digits) / 10**digits
            if full - nbytes[end - 1] < int(cap * MIB) <= full:
                break
        caps.append(cap)
    return tuple(caps)
