"""What every check may look at, and what it returns."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dplab.simulation.simulator import Predictor
from dplab.timeline import metrics
from dplab.timeline.tables import COLLECTIVES, is_kind
from dplab.timeline.timeline import Timeline
from dplab.units import format_ms

_STEPS_JUDGED = 200
_LEAST_COST_MS = 0.5


class Finding(NamedTuple):
    name: str  # stable, for programs
    title: str
    evidence: str
    cost_ms: float  # a step
    fix: str
    rank: int | None = None
    spoils_training: bool = False  # it changes what is learnt, and so comes before any matter of speed
    explains_ms: float = 0.0  # of the exposed transfer, which later checks then leave out

    def __str__(self) -> str:
        cost = "" if self.spoils_training and not self.cost_ms else f" (costs {format_ms(self.cost_ms)} a step)"
        return f"{self.title}{cost}. {self.evidence} Fix: {self.fix}"


class Evidence:
    def __init__(self, run: Timeline) -> None:
        self.whole = run
        self.recent = Timeline(run.facts, run.tables.last(_STEPS_JUDGED))
        self.run = self.recent if run.traced.all() else Timeline(run.facts, run.tables.last_traced(_STEPS_JUDGED))
        self.facts, self.settings, self.medians = (
            run.facts,
            run.settings,
            (self.run if run.traced.all() else run).medians,
        )
        self.step_ms = self.medians["step_ms"]
        self.ranks: list[int] = self.run.ranks
        self.found: list[Finding] = []  # by the checks before this one

    @property
    def explained_ms(self) -> float:
        return sum(finding.explains_ms for finding in self.found)

    def matters(self, cost_ms: float, share_of_step: float) -> bool:
        return cost_ms >= max(share_of_step * self.step_ms, _LEAST_COST_MS)

    def share(self, ms: float) -> str:
        return f"{ms / self.step_ms:.0%} of the step"

    @cached_property
    def times(self) -> dict[str, metrics.Floats]:
        """Each metric by [step, rank], in the recent steps. What needs tracing is the nearest traced step's."""
        run = self.recent if self.run is self.recent else self.whole
        times = {name: own.reshape(-1, len(self.ranks)) for name, own in run.per_rank_step.items()}
        rows = run.nearest_traced[-_STEPS_JUDGED:]
        return {
            name: own[rows] if name in metrics.need_tracing(self.facts) else own[-_STEPS_JUDGED:]
            for name, own in times.items()
        }

    @cached_property
    def collectives(self) -> NDArray[np.void]:
        return self.run.tables.spans[is_kind(self.run.tables.spans, *COLLECTIVES)]

    def exposed_ms(self, which: NDArray[np.bool_], *, with_peer_wait: bool = False) -> float:
        """The exposed time of these collectives: by default, only from the moment when all ranks had joined."""
        tables = self.run.tables
        rows, starts, ends = metrics.intervals_of(tables, *COLLECTIVES)
        starts = starts if with_peer_wait else metrics.transfer_starts(self.collectives)
        own = metrics.idle_during(
            tables, metrics.Intervals(rows[which], starts[which], ends[which]), metrics.computing(tables)
        )
        return float(np.median(own.total(len(tables.steps)).reshape(-1, len(self.ranks)).mean(1)))

    def named(self, name: str) -> NDArray[np.bool_]:
        return np.array([own == name for own in self.run.tables.names])[self.collectives["name"]]

    @cached_property
    def unused_maps(self) -> NDArray[np.bool_]:
        """DDP's all-reduces of which parameters were used."""
        sized = self.collectives["nbytes"] == 4 * len(self.facts.parameters)
        return self.named("all_reduce") & sized & (self.settings.find_unused_parameters or self.settings.static_graph)

    def count_per_step(self, which: NDArray[np.bool_]) -> int:
        return round(int(which.sum()) / len(self.run.tables.steps))

    @cached_property
    def predictor(self) -> Predictor | None:
        try:
            return Predictor(self.run)
        except ValueError:
            return None
