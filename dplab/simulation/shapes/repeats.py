"""Profiling a deep model again without running all of its blocks.

A plan profiles one model dozens of times. The first time runs every block, and shows which ones in a row do exactly the
same. Later times run the first two and the last of each such row, and copy the second one's segments for the others.
That is tried at once with the first time's settings, and used only if it gives the same.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from torch import Tensor, nn

from dplab.simulation.profile import ROOT
from dplab.simulation.shapes.segments import Segment
from dplab.timeline.lookups import Lookups
from dplab.timeline.metadata import Parameter
from dplab.tracing.fingerprints import tensors_in


class Passes(NamedTuple):
    forward: list[Segment]
    backward: list[Segment]
    cached_bytes: list[int]  # by block, of the weights' copies that autocast lets go at the end of forward
    lookups: list[Lookups]


@contextmanager
def chained(blocks: Sequence[nn.Module]) -> Iterator[set[int]]:
    """Fills with the blocks that take the output of the one before, and give one tensor like it."""
    found: set[int] = set()
    outputs: dict[int, weakref.ref[Tensor]] = {}

    def after(number: int, _: nn.Module, arguments: Any, keywords: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            given, before = _input(*arguments, **keywords), outputs.get(number - 1)
            if before and given is before() and given is not None and given.shape == output.shape:
                found.add(number)
            outputs[number] = weakref.ref(output)

    with ExitStack() as hooks:
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(after, number), with_kwargs=True))
        yield found


def _input(*arguments: Any, **keywords: Any) -> Tensor | None:
    return next(tensors_in((arguments, keywords)), None)


def _by_block(segments: list[Segment]) -> list[tuple[int, list[Segment]]]:
    """In their order. What lies between two blocks goes with the earlier one."""
    found: list[tuple[int, list[Segment]]] = [(ROOT, [])]
    for own in segments:
        if own.block not in (ROOT, found[-1][0]):
            found.append((own.block, []))
        found[-1][1].append(own)
    return found


def _are_equal(one: Sequence[tuple[float, ...]], other: Sequence[tuple[float, ...]]) -> bool:
    """But for rounding, since times are differences of sums."""
    return len(one) == len(other) and np.allclose(one, other, 1e-9, 1e-9)


class Repeats(NamedTuple):
    rows: list[range]  # of blocks that are alike
    gradients: dict[int, list[int]]  # each block's parameters

    @classmethod
    def of(cls, passes: Passes, chain: set[int], parameters: Sequence[Parameter]) -> Repeats:
        gradients = defaultdict(list)
        for index, own in enumerate(parameters):
            gradients[own.block].append(index)
        forward, backward = _by_block(passes.forward), _by_block(passes.backward)
        numbers = [block for block, _ in forward[1:]]
        if numbers != list(range(len(numbers))) or numbers[::-1] != [block for block, _ in backward[1:]]:
            return cls([], gradients)
        segments = [own + other for (_, own), (_, other) in zip(forward[1:], backward[:0:-1], strict=True)]

        def table(block: int) -> list[tuple[float, ...]]:
            places = {index: place for place, index in enumerate(gradients[block])}
            return [(own.block == ROOT, places.get(own.gradient, -1), *own[2:]) for own in segments[block]]

        def repeats(block: int) -> bool:
            return block in chain and _are_equal(table(block), table(block - 1))

        rows = [list(own) for alike, own in itertools.groupby(numbers[1:], repeats) if alike]
        return cls([range(own[0] - 1, own[-1] + 1) for own in rows if len(own) > 2], gradients)

    @contextmanager
    def skipping(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        with ExitStack() as undo:
            for block in (number for row in self.rows for number in row[2:-1]):
                undo.enter_context(mock.patch.object(blocks[block], "forward", _input))
            yield

    def reproduces(self, skipped: Passes, whole: Passes) -> bool:
        own = self.filled_in(skipped)
        return own is not None and _are_equal(own.forward + own.backward, whole.forward + whole.backward)

    def filled_in(self, passes: Passes) -> Passes | None:
        """None if a block leaves memory that is freed in some unknown place."""
        forward, backward = dict(_by_block(passes.forward)), dict(_by_block(passes.backward))
        cached = 0.0
        for _, copied, *skipped, _ in self.rows:
            left = sum(own.kept for own in forward[copied] + backward[copied])
            if left not in (0, passes.cached_bytes[copied]):
                return None
            cached += left * len(skipped)
            for block, segments in itertools.product(skipped, (forward, backward)):
                renamed = dict(zip(self.gradients[copied], self.gradients[block], strict=True))
                segments[block] = [
                    Segment(ROOT if own.block == ROOT else block, renamed.get(own.gradient, -1), *own[2:])
                    for own in segments[copied]
                ]
        numbers = sorted(forward.keys() - {ROOT})
        *earlier, last = (own for block in (ROOT, *numbers) for own in forward[block])
        return passes._replace(
            forward=[*earlier, last._replace(kept=last.kept - cached)],
            backward=[own for block in (ROOT, *numbers[::-1]) for own in backward[block]],
        )
