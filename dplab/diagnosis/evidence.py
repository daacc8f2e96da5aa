"""What every check may look at."""

from functools import cached_property

import numpy as np

from dplab.costs.link import Link
from dplab.diagnosis.finding import Finding, Unchecked
from dplab.diagnosis.traffic import Traffic
from dplab.diagnosis.work import Work
from dplab.simulation.simulator import Predictor
from dplab.timeline.metrics import Floats
from dplab.timeline.timeline import Timeline

_LEAST_COST_MS = 0.5
_NOTICEABLE_MS = 750  # what happens once is noise unless it is longer
_LONG_MS, _SHARE_OF_LONG = 10_000, 0.03


class Evidence:
    def __init__(self, run: Timeline, link: Link | None = None) -> None:
        self.run, self.expected_link = run, link
        self.facts, self.settings, self.observed = run.facts, run.settings, run.facts.observed
        self.medians, self.step_ms, self.ranks = run.medians, run.medians["step_ms"], run.ranks
        self.work, self.traffic = Work(run), Traffic(run)
        self.found: list[Finding] = []  # by the checks before this one

    @property
    def explained_ms(self) -> float:
        return sum(finding.explains_ms for finding in self.found)

    def matters(self, cost_ms: float, share_of_step: float) -> bool:
        return cost_ms >= max(share_of_step * self.step_ms, _LEAST_COST_MS)

    def adds_up(self, costs_ms: Floats, share_of_run: float, *, times: int = 2) -> bool:
        """Whether a cost that comes in some steps only is worth a finding."""
        share = costs_ms.mean() / self.work.mean_wall_ms
        recurs = np.count_nonzero(costs_ms > costs_ms.mean() / 2) >= times and costs_ms.mean() >= _LEAST_COST_MS
        if share >= share_of_run and (recurs or costs_ms.max() >= _NOTICEABLE_MS):
            return True
        return bool(share >= _SHARE_OF_LONG and costs_ms.max() >= _LONG_MS)

    def share(self, ms: float) -> str:
        return f"{ms / self.step_ms:.0%} of the step"

    def share_of_run(self, ms: float) -> str:
        return f"{ms / self.work.mean_wall_ms:.0%} of the run after warm-up"

    def blind_to(self, event: str, *names: str) -> list[Unchecked]:
        """Why these findings cannot be had, if the run does not hold that kind of event."""
        if event in self.observed.events or self.facts.origin == "predicted":
            return []
        return [self.needs_recording(*names)]

    def needs_recording(self, *names: str) -> Unchecked:
        source = "trace" if self.facts.origin == "imported" else "run"
        return Unchecked(names, f"This {source} does not show that; `dplab record` does.")

    @cached_property
    def predictor(self) -> Predictor | None:
        """For the checks of DDP's buckets."""
        try:
            return Predictor(self.run) if self.settings.strategy == "ddp" else None
        except ValueError:
            return None
