"""The collectives of traced steps from all over a run."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from dplab.diagnosis.work import Mask
from dplab.timeline import metrics
from dplab.timeline.metrics import Floats
from dplab.timeline.tables import COLLECTIVES, COMPUTE, KINDS, PURPOSES, is_kind
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes

_STEPS_USED = 200


class Traffic:
    """A mask selects among `collectives`. Each figure is the median step's."""

    def __init__(self, run: Timeline) -> None:
        self._facts, self._ranks = run.facts, len(run.ranks)
        self.is_seen = bool(run.traced.any())
        rows = np.flatnonzero(run.settled) if run.settled.any() else np.arange(len(run.settled))
        spread = rows[np.linspace(0, len(rows) - 1, min(len(rows), _STEPS_USED)).astype(np.intp)]
        # Early steps are traced more often, so each counts for the steps that it stands in for.
        chosen, self._stands_in = np.unique(run.nearest_traced[spread], return_inverse=True)
        self.tables = metrics.without_paused_collectives(run.tables.among(np.array(run.step_numbers)[chosen]))
        self.collectives = self.tables.spans[is_kind(self.tables.spans, *COLLECTIVES)]
        self.transfer_starts = metrics.transfer_starts(self.collectives)
        self._rows = metrics.step_rows(self.tables, self.collectives)

    def median(self, by_row: Floats, over_ranks: Callable[..., Floats] = np.mean) -> float:
        return float(np.median(over_ranks(by_row.reshape(-1, self._ranks), axis=1)[self._stands_in]))

    @cached_property
    def _computing(self) -> metrics.Intervals:
        return metrics.computing(self.tables)

    def _idle_ms(self, which: Mask, starts: Floats) -> Floats:
        spans = metrics.Intervals(self._rows[which], starts[which], self.collectives["end_ms"][which])
        return metrics.idle_during(self.tables, spans, self._computing).total(len(self.tables.steps)) * self.is_seen

    def exposed_ms(self, which: Mask) -> float:
        """From the moment when all ranks had joined."""
        return self.median(self._idle_ms(which, self.transfer_starts))

    def held_up_ms(self, which: Mask) -> float:
        """What blocking collectives cost: the wait that no rank escapes, or the transfer to the last to receive."""
        with_peer_wait = self.median(self._idle_ms(which, self.collectives["start_ms"]), np.min)
        return max(with_peer_wait, self.median(self._idle_ms(which, self.transfer_starts), np.max))

    def transfer_ms(self, which: Mask) -> float:
        spans = metrics.Intervals(self._rows[which], self.transfer_starts[which], self.collectives["end_ms"][which])
        return self.median(metrics.union(spans).total(len(self.tables.steps)))

    def total(self, values: ArrayLike) -> float:
        return self.median(np.bincount(self._rows, np.asarray(values), len(self.tables.steps)).astype(np.float64))

    def count(self, which: Mask) -> int:
        return round(self.total(which))

    def nbytes(self, which: Mask) -> float:
        return self.total(self.collectives["nbytes"] * which)

    def named(self, name: str) -> Mask:
        return np.array([own == name for own in self.tables.names], bool)[self.collectives["name"]]

    def of_purpose(self, *purposes: str) -> Mask:
        return np.isin(self.collectives["purpose"], [PURPOSES.index(own) for own in purposes])

    @cached_property
    def gradients(self) -> Mask:
        provisional = self.tables.provisional()[is_kind(self.tables.spans, *COLLECTIVES)]
        return (self.collectives["bucket"] >= 0) | self.of_purpose("gradients") | provisional

    @cached_property
    def unused_maps(self) -> Mask:
        """DDP's all-reduces of which parameters were used."""
        settings, sized = self._facts.settings, self.collectives["nbytes"] == 4 * len(self._facts.parameters)
        return self.named("all_reduce") & sized & (settings.find_unused_parameters or settings.static_graph)

    def phase_of(self, index: int) -> str:
        """The name of the phase in which that collective began."""
        own, spans = self.collectives[index], self.tables.spans
        before = (
            (spans["rank"] == own["rank"]) & (spans["step"] == own["step"]) & (spans["start_ms"] <= own["start_ms"])
        )
        phases = spans[before & is_kind(spans, *COMPUTE)]
        return self.tables.names[phases["name"][phases["start_ms"].argmax()]] if len(phases) else "data"

    def costliest(self, which: Mask) -> Mask:
        """Those of the one kind and line that take longest."""
        keys = self.collectives["site"].astype(np.int64) * len(KINDS) + self.collectives["kind"]
        lengths = (self.collectives["end_ms"] - self.transfer_starts)[which]
        return which & (keys == np.bincount(keys[which], lengths + 1e-9).argmax())

    def describe(self, which: Mask) -> str:
        """As in "an all-gather of 8 MiB in forward, from loss.py:41". They are of one kind."""
        first, count = int(np.argmax(which)), max(self.count(which), 1)
        own = self.collectives[first]
        kind = KINDS[own["kind"]].replace("_", "-").replace("other", "collective")
        what = f"{count:,} {kind}s" if count > 1 else f"{'an' if kind[0] == 'a' else 'a'} {kind}"
        size = f" of {format_bytes(nbytes)}{' in all' * (count > 1)}" if (nbytes := self.nbytes(which)) else ""
        phase = self.phase_of(first)
        where = {"data": "between steps", "loop": "between steps", "clip": "after backward"}.get(phase, f"in {phase}")
        return f"{what}{size} {where}" + (f", from {self.tables.names[own['site'] - 1]}" if own["site"] else "")
