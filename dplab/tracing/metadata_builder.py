"""The facts of a run that only its steps reveal."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean, median_low

import msgspec
import numpy as np

from dplab.timeline.lookups import Lookups
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.observations import BlindSpots, BucketLayout, HeldMemory, UntracedSteps
from dplab.tracing.records import StepRecord, gradient_shares, phases_with_hidden_waits

_GRADIENT_SAMPLES_KEPT = 32


class MetadataBuilder:
    def __init__(self, facts: RunMetadata) -> None:
        self.known = facts
        self._shares: deque[list[float]] = deque(maxlen=_GRADIENT_SAMPLES_KEPT)
        self._held: dict[int, HeldMemory] = {}
        self._untraced: dict[int, list[float]] = {}
        self._lookups: dict[int, Sequence[Lookups]] = {}
        self._row_bytes: deque[int] = deque(maxlen=_GRADIENT_SAMPLES_KEPT)

    def take(self, rank: int, message: object) -> None:
        match message:
            case BucketLayout(members):
                self.update(buckets=members)
            case HeldMemory():
                self._held[rank] = message
            case UntracedSteps(step_ms):
                self._untraced[rank] = step_ms
            case BlindSpots(reasons):
                self.update(caveats=tuple(dict.fromkeys((*self.known.caveats, *reasons))))
            case StepRecord() if message.traced:
                if not (phases := phases_with_hidden_waits(message)).issubset(self.known.hidden_waits):
                    self.update(hidden_waits=tuple(sorted(phases.union(self.known.hidden_waits))))
                if message.gradients:
                    self._shares.append(gradient_shares(message))
                    self._note_unused(message.gradients)
                if message.lookups:
                    self._lookups[rank] = message.lookups
                if self.known.settings.split_embeddings and any(
                    own.purpose == "row_mask" for own in message.collectives
                ):
                    self._row_bytes += [own.nbytes for own in message.collectives if own.bucket >= 0][-1:]

    def _note_unused(self, gradients: list[float | None]) -> None:
        """A split table that is not tied has no gradient from autograd."""
        known = self.known
        missing = (own for own, time in zip(known.parameters, gradients, strict=False) if time is None)
        if any(not (known.settings.split_embeddings and own.table == "untied") for own in missing):
            self.update(has_unused_parameters=True)

    def update(self, **changes: object) -> None:
        self.known = msgspec.structs.replace(self.known, **changes)

    def inherit(self, earlier: MetadataBuilder) -> None:
        self._shares, self._held, self._lookups = earlier._shares.copy(), earlier._held, earlier._lookups

    def facts(self) -> RunMetadata:
        shares, held = list(self._shares), [own for _, own in sorted(self._held.items())]
        return msgspec.structs.replace(
            self.known,
            gradient_shares=tuple(np.median(shares, axis=0).tolist()) if shares else (),
            untraced_step_ms=tuple(map(fmean, zip(*self._untraced.values(), strict=False))),
            lookups=tuple(map(_mean, zip(*self._lookups.values(), strict=True))),
            row_bytes=median_low(self._row_bytes) if self._row_bytes else None,
            memory=tuple(own.memory for own in held),
            moments=max((own.moments for own in held), default=0),
        )


def _mean(ranks: Sequence[Lookups]) -> Lookups:
    numbers, distinct, singles, dense = zip(*ranks, strict=True)
    return Lookups(numbers[0], fmean(distinct), fmean(singles), any(dense))
