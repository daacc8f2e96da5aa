"""Ranks that wait for their data."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome
from dplab.diagnosis.options import spelled
from dplab.units import plural

_SHARE = 0.15


def check(evidence: Evidence) -> Iterator[Outcome]:
    yield from _loader(evidence) if evidence.work.saw_loader else _before_forward(evidence)


def _before_forward(evidence: Evidence) -> Iterator[Outcome]:
    work = evidence.work
    is_a_users_loop = evidence.facts.is_recording or evidence.facts.origin == "imported"
    data_ms = float(np.median(work["data"].min(1)))
    if evidence.matters(data_ms, _SHARE):
        yield Finding(
            "slow_data",
            "Loading data, or the loop's own code, is slow" if is_a_users_loop else "Data loading is slow",
            f"Every rank spends {evidence.share(data_ms)} before forward{work.site('data')}.",
            data_ms,
            "if that is the data, load it ahead in a DataLoader with num_workers, or prepare it beforehand.",
        )


def _loader(evidence: Evidence) -> Iterator[Outcome]:
    """By the mean: with workers, batches come in bursts."""
    work, observed, costs = evidence.work, evidence.observed, evidence.work["loader"].max(1)
    if not evidence.adds_up(costs, _SHARE):
        return
    work.explain(costs)
    work.remove("loader", work["loader"])
    starts, workers = work.named("loader start").any(1) & work.settled, observed.loader_workers
    restart_ms = (costs - np.median(costs))[starts].sum() / len(costs)
    steps = costs > costs.mean() / 2
    site = "" if workers else work.site("loader", steps[:, None])
    seen = f"The loop waits for its DataLoader in {work.when(steps)}, for {evidence.share_of_run(costs.mean())}{site}."
    if restart_ms > costs.mean() / 2:
        seen += " Most of that is at the start of an epoch."
    if workers and restart_ms > costs.mean() / 2:
        fix = "make the epochs longer" if observed.persistent_workers else spelled(observed, "persistent_workers")
    else:
        seen += "" if workers is None else f" It has {plural(workers, 'worker')}."
        more = 2 * workers if workers else 4
        fix = (
            f"{spelled(observed, 'workers', more)} (more, if there are cores for them), or prepare the data beforehand"
        )
        if not workers:  # Python's default starts them by running the script again
            fix += f". Unless the script has a `__main__` guard, workers also need {spelled(observed, 'fork')}"
    yield Finding("slow_data", "Data loading is slow", seen, float(costs.mean()), f"{fix}.")
