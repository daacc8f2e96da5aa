"""Gathering the ranks' messages into whole steps."""

from collections import defaultdict, deque
from collections.abc import Sequence

import msgspec
import numpy as np

from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import Tables
from dplab.timeline.timeline import Timeline
from dplab.tracing.metadata_builder import MetadataBuilder
from dplab.tracing.records import StepRecord, to_rank_step
from dplab.units import format_ms

_TOLERATED_OVERRUN = 0.1  # of the time that the emulated link allows
_UNNOTICED_OVERRUN = 0.03  # of the step


class Collector:
    """Keeps the latest `window` steps that every rank has finished."""

    def __init__(self, facts: RunMetadata, window: int | None = None) -> None:
        self.steps: deque[Sequence[StepRecord]] = deque(maxlen=window)
        self._builder = MetadataBuilder(facts)
        self._partial: defaultdict[int, dict[int, StepRecord]] = defaultdict(dict)

    @property
    def facts(self) -> RunMetadata:
        return self._builder.known

    def inherit(self, earlier: Collector) -> tuple[int, ...]:
        """Go on from steps of the same model under another cap. Returns the order of its gradients if that
        can spare DDP its first, provisional step."""
        facts, settings = earlier.facts, self.facts.settings
        plain = settings.rebuilds_buckets and settings.settling_steps == 1
        plain = plain and not (settings.compile or settings.split_embeddings)
        uniform = len({(parameter.dtype, parameter.sparse) for parameter in facts.parameters}) == 1
        if not (earlier.steps and plain and uniform and not facts.parameters[0].sparse):
            return ()
        self._builder.inherit(earlier._builder)
        return tuple(index for bucket in facts.buckets for index in bucket)

    def add_caveat(self, note: str) -> None:
        self._builder.update(caveats=(*self.facts.caveats, note))

    def take(self, rank: int, message: object) -> bool:
        """Whether this message completed a step."""
        self._builder.take(rank, message)
        if not isinstance(message, StepRecord):
            return False
        if message.step < 0:
            return False
        arrived = self._partial[message.step]
        arrived[rank] = message._replace(gradients=None)
        if len(arrived) < self.facts.hardware.world_size:
            return False
        self.steps.append([record for _, record in sorted(self._partial.pop(message.step).items())])
        return True

    def timeline(self, steps: Sequence[Sequence[StepRecord]] | None = None) -> Timeline | None:
        if not (steps := list(self.steps) if steps is None else steps):
            return None
        origin_s = min(record.phases[0].start_s for record in steps[0])
        tables = Tables.of(to_rank_step(rank, own, origin_s) for step in steps for rank, own in enumerate(step))
        every = [record for step in steps for record in step]
        facts = msgspec.structs.replace(
            self._builder.facts(),
            clock_error_ms=max(record.clock_error_s for record in every) * 1e3,
            caveats=(*self.facts.caveats, *self._caveats(every)),
        )
        return Timeline(facts, tables)

    def _caveats(self, every: list[StepRecord]) -> list[str]:
        notes = []
        settings = self.facts.settings
        if any(record.provisional for record in every):
            notes.append(
                f"With warmup={settings.warmup}, the run starts on DDP's provisional buckets and includes their "
                "rebuild. Leave warmup out to see steady steps only."
            )
        if link := settings.link:
            ranks = self.facts.hardware.world_size
            allowed_ms = sum(
                float(link.times_ms(own.kind, own.nbytes, *own.group.shape(ranks))) for own in every[-1].collectives
            )
            overrun_ms = float(np.median([record.overrun_s for record in every])) * 1e3
            step_ms = float(np.median([record.seconds for record in every])) * 1e3
            if ranks > 1 and overrun_ms > max(_TOLERATED_OVERRUN * allowed_ms, _UNNOTICED_OVERRUN * step_ms):
                notes.append(
                    f"The real backend could not keep up with the emulated link: it took "
                    f"{format_ms(allowed_ms + overrun_ms)} a step where the link allows {format_ms(allowed_ms)}. "
                    "These times are slower than that link's; emulate a slower one."
                )
        return notes
