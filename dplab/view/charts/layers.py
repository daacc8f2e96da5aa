"""Dividing a backward pass by the layers whose gradients it computes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dplab.timeline.metadata import Parameter, RunMetadata
from dplab.timeline.metrics import Floats, Indices
from dplab.timeline.tables import Table


class Stretch(NamedTuple):
    """Backward, from one gradient until the last gradient of one or more layers."""

    start_ms: float
    end_ms: float
    title: str
    labels: tuple[str, ...]  # ever shorter
    nbytes: int
    buckets: list[int]


@lru_cache(maxsize=4)
def _layers_of(parameters: tuple[Parameter, ...]) -> tuple[Indices, list[str]]:
    """Each parameter's layer, and the layers' names. A layer is a repeated block, or a module outside those."""
    paths = [list(accumulate(own.name.split("."), "{}.{}".format)) for own in parameters]
    blocks_under = defaultdict(set)
    for parameter, path in zip(parameters, paths, strict=True):
        for module in path:
            blocks_under[module].add(parameter.block)
    codes: dict[str, int] = {}
    layers = []
    for parameter, path in zip(parameters, paths, strict=True):
        in_block = (module for module in path if len(blocks_under[module]) == 1)
        layers.append(codes.setdefault(next(in_block) if parameter.block >= 0 else path[-2:][0], len(codes)))
    return np.array(layers, np.intp), list(codes)


def short_names(layer: str) -> tuple[str, ...]:
    """Ever shorter. "model.blocks.3" is "b3", since a bare number would look like a bucket's."""
    *outer, last = layer.split(".")
    if not last.isdigit():
        return last, last[:4], last[:3]
    holder = outer[-1] if outer else "L"
    return (f"{holder[0]}{holder[-1]}.{last}" if holder[-1].isdigit() else f"{holder[0]}{last}",)


class Layers:
    def __init__(self, facts: RunMetadata) -> None:
        self._facts = facts
        self._members = np.array([index for bucket in facts.buckets for index in bucket], np.intp)
        self._bucket = np.repeat(np.arange(len(facts.buckets)), [len(bucket) for bucket in facts.buckets])
        self._nbytes = np.array([parameter.nbytes for parameter in facts.parameters])[self._members]
        self._rows = (self._bucket == len(facts.buckets) - 1) & bool(facts.split_tables)
        self._nbytes[self._rows] = (facts.row_bytes or 0) // max(len(facts.split_tables), 1)
        self._named = not any(" " in own.name for own in facts.parameters[:1])  # a trace's are "gradient 0" and so on
        layer, self._names = _layers_of(facts.parameters)
        self._layer = layer[self._members]

    def divide(self, start_ms: float, end_ms: float, queued: Table, origin_ms: float, least_ms: float) -> list[Stretch]:
        """A backward pass, by the `queued` spans of its buckets. Empty if nothing divides it, as under no_sync."""
        if not len(queued) or sorted(queued["bucket"].tolist()) != list(range(len(self._facts.buckets))):
            return []
        full_ms = (queued["start_ms"][np.argsort(queued["bucket"])] - origin_ms).clip(start_ms, end_ms)
        stretches = list(self._stretches(start_ms, np.maximum.accumulate(full_ms) - start_ms, least_ms))
        if len(stretches) < 2:
            return []
        # The first also has the loss and a tied head, which often outweigh the layer that it is named for.
        first = stretches[0]
        return [first._replace(labels=(*(f"loss to {own}" for own in first.labels[:1]), *first.labels)), *stretches[1:]]

    def _stretches(self, start_ms: float, ready_ms: Floats, least_ms: float) -> Iterator[Stretch]:
        """Layers shorter than `least_ms` join the next. Without names or sampled gradients, it divides by bucket."""
        by_layer = self._named and self._facts.gradient_shares
        times = self._facts.gradient_times(ready_ms)[self._members] if by_layer else ready_ms[self._bucket]
        times[self._rows] = ready_ms[-1]
        order = np.argsort(times, kind="stable")
        times, group = times[order], (self._layer if by_layer else self._bucket)[order]
        ends = np.append(np.flatnonzero(np.diff(group)), len(order) - 1)  # each group's last gradient
        end_times, first, began = times[ends], 0, 0.0
        while first < len(ends):
            reach = end_times[min(int(np.searchsorted(end_times, began + least_ms)), len(ends) - 1)]
            last = int(np.searchsorted(end_times, reach, "right")) - 1
            inside = order[ends[first - 1] + 1 if first else 0 : ends[last] + 1]
            # All but the last group are short, or they would have had a stretch of their own.
            longest = int(np.searchsorted(end_times, reach))
            main = order[ends[longest - 1] + 1 if longest else 0 : ends[longest] + 1]
            dominates = longest == first or end_times[longest - 1] - began < (reach - began) / 2
            buckets = np.unique(self._bucket[inside]).tolist()
            yield Stretch(
                start_ms + began,
                start_ms + reach,
                self._title(inside, buckets),
                self._labels(main if dominates else inside),
                int(self._nbytes[inside].sum()),
                buckets,
            )
            first, began = last + 1, float(reach)

    def _labels(self, inside: Indices) -> tuple[str, ...]:
        first, last = (short_names(self._names[code]) for code in self._layer[inside[[0, -1]]])
        return () if not self._named else first if first == last else (f"{first[-1]}–{last[-1]}",)

    def _title(self, inside: Indices, buckets: list[int]) -> str:
        if not self._named:
            return numbered("bucket", buckets)
        names = [self._names[code] for code in dict.fromkeys(self._layer[inside].tolist())]
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]} ({len(names):,} layers)"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun} {numbers[0]}" if len(numbers) == 1 else f"{noun}s {numbers[0]} to {numbers[-1]}"
