"""torch's rule for cutting gradients into buckets. tests/test_bucket_rule.py holds it to real DDP."""

import math
from collections.abc import Sequence

from dplab.core.facts import Parameter
from dplab.core.metrics import Floats
from dplab.core.settings import Settings
from dplab.core.units import MIB

DEFAULT_CAPS_MB = (1, 25)

Layout = tuple[tuple[int, ...], ...]


def limits(settings: Settings) -> list[int]:
    """Bytes at which each bucket closes; the last limit repeats."""
    uniform = DEFAULT_CAPS_MB if settings.bucket_cap_mb is None else (settings.bucket_cap_mb,)
    return [int(cap * MIB) for cap in settings.bucket_cap_mb_list or uniform]


def layout(parameters: Sequence[Parameter], ready_order: Sequence[int], settings: Settings) -> Layout:
    """The steady buckets in launch order, as indices into `parameters`."""
    if not settings.can_change_buckets:  # one for each dtype
        dtypes = dict.fromkeys(parameter.dtype for parameter in parameters)
        return tuple(tuple(i for i, parameter in enumerate(parameters) if parameter.dtype == dtype) for dtype in dtypes)
    if settings.strategy == "bucketed":
        return tuple(cut(parameters, range(len(parameters))[::-1], limits(settings)))
    if settings.rebuilds_buckets or settings.strategy == "horovod-style":
        return tuple(cut(parameters, ready_order, limits(settings)))
    return tuple(sorted(cut(parameters, range(len(parameters)), limits(settings)), reverse=True))


def cut(parameters: Sequence[Parameter], order: Sequence[int], limits: Sequence[int]) -> list[tuple[int, ...]]:
    """A tensor is added first, and its bucket closes if it has then reached the limit.

    Each dtype fills buckets of its own and has its own place in the limits.
    """
    buckets: list[tuple[int, ...]] = []
    filling: dict[str, list[int]] = {}
    filled: dict[str, int] = {}
    closed: dict[str, int] = {}
    for index in order:
        parameter = parameters[index]
        if parameter.sparse:
            buckets.append((index,))
            continue
        dtype = parameter.dtype
        filling.setdefault(dtype, []).append(index)
        filled[dtype] = filled.get(dtype, 0) + parameter.nbytes
        if filled[dtype] >= limits[min(closed.get(dtype, 0), len(limits) - 1)]:
            buckets.append(tuple(filling[dtype]))
            filling[dtype], filled[dtype], closed[dtype] = [], 0, closed.get(dtype, 0) + 1
    # torch takes the unfilled ones from a hash map, which yields the dtype seen last first.
    return buckets + [tuple(bucket) for bucket in reversed(filling.values()) if bucket]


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
