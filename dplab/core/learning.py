"""The facts of a run that only its steps reveal."""

from collections import deque

import msgspec
import numpy as np

from dplab.core.facts import Facts
from dplab.core.messages import Buckets, Held
from dplab.core.stamps import Stamps, gradient_shares

_GRADIENT_SAMPLES_KEPT = 32


class Learning:
    def __init__(self, facts: Facts) -> None:
        self.known = facts
        self._shares: deque[list[float]] = deque(maxlen=_GRADIENT_SAMPLES_KEPT)
        self._held: dict[int, Held] = {}

    def take(self, rank: int, message: object) -> None:
        match message:
            case Buckets(members):
                self.update(buckets=members)
            case Held():
                self._held[rank] = message
            case Stamps() if message.gradients:
                if None in message.gradients:
                    self.update(has_unused_parameters=True)
                if shares := gradient_shares(message):
                    self._shares.append(shares)

    def update(self, **changes: object) -> None:
        self.known = msgspec.structs.replace(self.known, **changes)

    def inherit(self, earlier: "Learning") -> None:
        self._shares, self._held = earlier._shares.copy(), earlier._held

    def facts(self) -> Facts:
        shares, held = list(self._shares), [own for _, own in sorted(self._held.items())]
        return msgspec.structs.replace(
            self.known,
            gradient_shares=tuple(np.median(shares, axis=0).tolist()) if shares else (),
            memory=tuple(own.memory for own in held),
            moments=max((own.moments for own in held), default=0),
        )
