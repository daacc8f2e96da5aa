"""Gathering the ranks' messages into whole steps."""

from collections import defaultdict, deque
from collections.abc import Sequence

import msgspec
import numpy as np

from dplab.core.facts import Facts
from dplab.core.learning import Learning
from dplab.core.stamps import Stamps, to_rank_step
from dplab.core.tables import Tables
from dplab.core.timeline import Timeline
from dplab.core.units import format_ms

_TOLERATED_OVERRUN = 0.1  # of the time that the emulated link allows


class Collector:
    """Keeps the latest `window` steps that every rank has finished."""

    def __init__(self, facts: Facts, window: int | None = None) -> None:
        self.steps: deque[Sequence[Stamps]] = deque(maxlen=window)
        self._learning = Learning(facts)
        self._partial: defaultdict[int, dict[int, Stamps]] = defaultdict(dict)

    @property
    def facts(self) -> Facts:
        return self._learning.known

    def inherit(self, earlier: "Collector") -> tuple[int, ...]:
        """Go on from steps of the same model under another cap. Returns the order of its gradients if that
        can spare DDP its first, provisional step."""
        facts, settings = earlier.facts, self.facts.settings
        plain = settings.rebuilds_buckets and settings.settling_steps == 1 and not settings.compile
        uniform = len({(parameter.dtype, parameter.sparse) for parameter in facts.parameters}) == 1
        if not (earlier.steps and plain and uniform and not facts.parameters[0].sparse):
            return ()
        self._learning.inherit(earlier._learning)
        return tuple(index for bucket in facts.buckets for index in bucket)

    def take(self, rank: int, message: object) -> bool:
        """Whether this message completed a step."""
        self._learning.take(rank, message)
        if not isinstance(message, Stamps):
            return False
        if message.step < 0:
            return False
        arrived = self._partial[message.step]
        arrived[rank] = message._replace(gradients=None)
        if len(arrived) < self.facts.hardware.world_size:
            return False
        self.steps.append([stamps for _, stamps in sorted(self._partial.pop(message.step).items())])
        return True

    def timeline(self, steps: Sequence[Sequence[Stamps]] | None = None) -> Timeline | None:
        if not (steps := list(self.steps) if steps is None else steps):
            return None
        origin_s = min(stamps.phases[0][1] for stamps in steps[0])
        tables = Tables.of(to_rank_step(rank, own, origin_s) for step in steps for rank, own in enumerate(step))
        every = [stamps for step in steps for stamps in step]
        facts = msgspec.structs.replace(
            self._learning.facts(),
            clock_error_ms=max(stamps.clock_error_s for stamps in every) * 1e3,
            caveats=tuple(self._caveats(every)),
        )
        return Timeline(facts, tables)

    def _caveats(self, every: list[Stamps]) -> list[str]:
        notes = []
        settings = self.facts.settings
        if any(stamps.provisional for stamps in every):
            notes.append(
                f"With warmup={settings.warmup}, the run starts on DDP's provisional buckets and includes their "
                "rebuild. Leave warmup out to see steady steps only."
            )
        if link := settings.link:
            ranks = self.facts.hardware.world_size
            allowed_ms = sum(float(link.times_ms(kind, nbytes, ranks)) for kind, _, nbytes, *_ in every[-1].collectives)
            overrun_ms = float(np.median([stamps.overrun_s for stamps in every])) * 1e3
            if ranks > 1 and overrun_ms > _TOLERATED_OVERRUN * allowed_ms:
                notes.append(
                    f"The real backend could not keep up with the emulated link: it took "
                    f"{format_ms(allowed_ms + overrun_ms)} a step where the link allows {format_ms(allowed_ms)}. "
                    "These times are slower than that link's; emulate a slower one."
                )
        return notes
