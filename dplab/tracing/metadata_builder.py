"""The facts of a run that only its steps reveal."""

from collections import deque

import msgspec
import numpy as np

from dplab.timeline.metadata import RunMetadata
from dplab.timeline.observations import BucketLayout, HeldMemory
from dplab.tracing.records import StepRecord, gradient_shares

_GRADIENT_SAMPLES_KEPT = 32


class MetadataBuilder:
    def __init__(self, facts: RunMetadata) -> None:
        self.known = facts
        self._shares: deque[list[float]] = deque(maxlen=_GRADIENT_SAMPLES_KEPT)
        self._held: dict[int, HeldMemory] = {}

    def take(self, rank: int, message: object) -> None:
        match message:
            case BucketLayout(members):
                self.update(buckets=members)
            case HeldMemory():
                self._held[rank] = message
            case StepRecord() if message.gradients:
                if None in message.gradients:
                    self.update(has_unused_parameters=True)
                if shares := gradient_shares(message):
                    self._shares.append(shares)

    def update(self, **changes: object) -> None:
        self.known = msgspec.structs.replace(self.known, **changes)

    def inherit(self, earlier: "MetadataBuilder") -> None:
        self._shares, self._held = earlier._shares.copy(), earlier._held

    def facts(self) -> RunMetadata:
        shares, held = list(self._shares), [own for _, own in sorted(self._held.items())]
        return msgspec.structs.replace(
            self.known,
            gradient_shares=tuple(np.median(shares, axis=0).tolist()) if shares else (),
            memory=tuple(own.memory for own in held),
            moments=max((own.moments for own in held), default=0),
        )
