"""Choosing buckets: the uniform caps worth trying, and plans with a size for each bucket."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dplab.config.settings import Settings
from dplab.costs import buckets
from dplab.simulation.link_fit import replay
from dplab.simulation.simulator import Predictor
from dplab.timeline.metadata import Parameter
from dplab.timeline.metrics import Floats
from dplab.timeline.remarks import tail_tensor
from dplab.units import MIB

SMALLEST_CAP_MB = 0.1
_CAPS_TRIED = 48
_NEGLIGIBLE = 0.002
_MOST_CUTS = 256
_MOST_BUCKETS = 32


def cap_range(whole_mb: float, settings: Settings) -> tuple[float, float]:
    """From a cap that is surely too small to one that takes the whole model."""
    smallest = max(min(SMALLEST_CAP_MB, whole_mb / 64), settings.smallest_cap_mb)
    return smallest, max(whole_mb, smallest) * 1.06


def uniform_caps(predictor: Predictor, settings: Settings) -> list[float]:
    """Round sizes, evenly spread on a logarithmic scale."""
    caps = np.geomspace(*cap_range(predictor.facts.trained_bytes / MIB, settings), _CAPS_TRIED)
    return sorted({float(f"{cap:.2g}") for cap in caps})


def step_ms_by_cap(predictor: Predictor, settings: Settings) -> dict[float, float]:
    return {cap: predictor.step_ms(settings.changed(bucket_cap_mb=cap)) for cap in uniform_caps(predictor, settings)}


def with_best_cap(predictor: Predictor, settings: Settings) -> Settings:
    """Of those that are as good, torch's default, or else the largest: each bucket has a launch to pay for."""
    by_cap = {None: predictor.step_ms(settings.changed(bucket_cap_mb=None))} | dict(
        reversed(step_ms_by_cap(predictor, settings).items())
    )
    good_ms = min(by_cap.values()) * (1 + _NEGLIGIBLE)
    return settings.changed(bucket_cap_mb=next(cap for cap, ms in by_cap.items() if ms <= good_ms))


def best_cuts(
    ready_ms: Floats, nbytes: Floats, time_ms: Callable[[Floats], Floats], launch_ms: float, most: int
) -> list[list[int]]:
    """For 1 to `most` buckets, the ends of those that finish the last all-reduce soonest.

    Exact for a queue in which each launch delays all later gradients by `launch_ms`: with k buckets
    behind it, only the soonest finish of a prefix matters to what follows.
    """
    count = len(ready_ms)
    before = np.append(0.0, np.cumsum(nbytes))
    sizes = before[None, 1:] - before[:-1, None]  # [first, last]
    takes = np.where(np.tri(count, dtype=bool).T, time_ms(sizes.clip(0)), np.inf)
    free = np.append(0.0, np.full(count - 1, np.inf))  # when the link is free for a bucket that starts here
    firsts, plans = [], []
    for launched in range(min(most, count)):
        finish = np.maximum(free[:, None], ready_ms[None, :] + launched * launch_ms) + takes
        firsts.append(finish.argmin(0))
        free = np.append(np.inf, finish.min(0)[:-1])
        ends = [count]
        for choice in firsts[:0:-1]:
            ends.insert(0, int(choice[ends[0] - 1]))
        plans.append(ends)
    return plans


def plans(predictor: Predictor, settings: Settings) -> list[tuple[float, ...]]:
    """Values for bucket_cap_mb_list, one for each number of buckets."""
    facts, profile, network = predictor.facts, predictor.profile.under(settings), predictor.network(settings)
    # Several dtypes share one list but not one position in it, and without a rebuild it is read backwards.
    if len({parameter.dtype for parameter in facts.parameters}) > 1 or not settings.rebuilds_buckets:
        return []
    ordered = [facts.parameters[index] for index in profile.ready_order]
    own = np.array([parameter.nbytes for parameter in ordered], np.float64)
    sent = np.array([parameter.sent_bytes(settings, network.world_size) for parameter in ordered], np.float64)
    work_ms = np.maximum.accumulate(profile.ready_ms[profile.ready_order])
    # Gradients come later beside communication; about as much later for any fine cut.
    unlaunched = network._replace(contention=replace(network.contention, launch_ms=0.0))
    ends = _possible_ends(own)
    sizes = np.diff(np.cumsum(sent)[ends - 1], prepend=0.0)
    ready_ms = replay(work_ms[ends - 1], sizes, unlaunched).ready
    found = best_cuts(ready_ms, sizes, lambda n: network.times_ms("all_reduce", n), network.launch_ms, _MOST_BUCKETS)
    return [buckets.caps_for(own, [int(ends[end - 1]) for end in plan]) for plan in found[1:]]


def _possible_ends(nbytes: Floats) -> np.ndarray:
    """Every tensor, or where there are many, those that end an equal share of the bytes."""
    if len(nbytes) <= _MOST_CUTS:
        return np.arange(1, len(nbytes) + 1)
    total = np.cumsum(nbytes)
    crossing = np.searchsorted(total, np.linspace(0, total[-1], _MOST_CUTS // 2 + 1)[1:-1])
    # Both sides of the tensor that crosses, so that a large one can have a bucket to itself.
    ends: np.ndarray = np.unique(np.concatenate([crossing, crossing + 1, [len(nbytes)]]).clip(1))
    return ends


def layout_of(predictor: Predictor, settings: Settings) -> buckets.Layout:
    return buckets.layout(predictor.facts.parameters, predictor.profile.under(settings).ready_order, settings)


def unavoidable_tail(predictor: Predictor) -> tuple[Parameter, float] | None:
    """The tensor that dominates the last gradients, if one does, and the ms that no cap can hide of it."""
    facts, network = predictor.facts, predictor.network(predictor.facts.settings)
    tensor = tail_tensor(facts) if facts.knows_each_gradient else None
    return (tensor, float(network.times_ms("all_reduce", facts.sent_bytes(tensor)))) if tensor else None
