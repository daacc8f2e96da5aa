"""The facts of a run that only its steps reveal."""

from collections import deque
from statistics import fmean

import msgspec
import numpy as np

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
                if message.gradients and None in message.gradients:
                    self.update(has_unused_parameters=True)

    def update(self, **changes: object) -> None:
        self.known = msgspec.structs.replace(self.known, **changes)

    def inherit(self, earlier: "MetadataBuilder") -> None:
        self._shares, self._held = earlier._shares.copy(), earlier._held

    def facts(self) -> RunMetadata:
        shares, held = list(self._shares), [own for _, own in sorted(self._held.items())]
        return msgspec.structs.replace(
            self.known,
            gradient_shares=tuple(np.median(shares, axis=0).tolist()) if shares else (),
            untraced_step_ms=tuple(map(fmean, zip(*self._untraced.values(), strict=False))),
            memory=tuple(own.memory for own in held),
            moments=max((own.moments for own in held), default=0),
        )
