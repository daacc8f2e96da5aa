"""The rows of a Gantt chart: which ranks are drawn, each with a lane for compute and one for each of its groups."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dplab.timeline import metrics
from dplab.timeline.tables import COLLECTIVES, Tables, is_kind
from dplab.timeline.timeline import Timeline

_MOST_RANKS = 8
_MOST_LANES = 6  # for a rank's groups; further ones share the last
_GAP = 0.3


class RankLanes(NamedTuple):
    rank: int
    name: str
    aside: str
    groups: tuple[tuple[int, ...], ...]  # for each comm lane

    @property
    def height(self) -> float:
        return 1 + len(self.groups) + _GAP

    def labels(self, world_size: int, step: Tables) -> Iterator[tuple[float, str]]:
        """Each lane's place below the top, and its label."""
        yield 0.5, f"<b>{self.name}</b> compute"
        ranks = step.group_ranks(world_size)
        for lane, groups in enumerate(self.groups):
            among = (
                "others"
                if len(groups) > 1
                else "all"
                if len(ranks[groups[0]]) == world_size
                else _short(ranks[groups[0]])
            )
            label = "comm" if self.groups == ((0,),) else among if self.aside and not lane else f"comm: {among}"
            yield 1.6 + lane, f"{self.aside * (not lane)} {label}"


def _short(ranks: tuple[int, ...]) -> str:
    if len(ranks) <= 2:
        return ", ".join(map(str, ranks))
    return (
        f"{ranks[0]}–{ranks[-1]}" if ranks[-1] - ranks[0] == len(ranks) - 1 else f"{ranks[0]}, {ranks[1]}…{ranks[-1]}"
    )


def lanes(run: Timeline, step: Tables, wanted: int | None = None) -> list[RankLanes]:
    collectives, drawn = step.spans[is_kind(step.spans, *COLLECTIVES)], []
    for rank, (name, aside) in _chosen_ranks(run, step, wanted).items():
        of_rank = collectives["group"][collectives["rank"] == rank]
        used = np.unique(of_rank).tolist() or [0]
        groups = [*((own,) for own in used[: _MOST_LANES - 1]), tuple(used[_MOST_LANES - 1 :])]
        drawn.append(RankLanes(rank, name, aside, tuple(filter(None, groups))))
    return drawn


def _chosen_ranks(run: Timeline, step: Tables, wanted: int | None) -> dict[int, tuple[str, str]]:
    """The ranks to draw, each with its name and an aside. Of many, two say more than all."""
    ranks = step.steps["rank"].tolist()
    if run.world_size > 2 and run.facts.origin == "predicted" and _all_alike(step):
        return {ranks[0]: ("all ranks", "")}
    if run.world_size <= _MOST_RANKS or len(ranks) == 1:
        return {rank: (f"rank {rank}", "") for rank in ranks}
    by_work = np.argsort(metrics.work_ms(metrics.per_rank_step(step, run.facts)), kind="stable")
    roles = {ranks[by_work[(len(ranks) - 1) // 2]]: "typical", ranks[by_work[-1]]: "slowest"}
    if wanted in ranks:
        roles.setdefault(wanted, "chosen")
    return {rank: (role, f"(rank {rank})") for rank, role in roles.items()}


def _all_alike(step: Tables) -> bool:
    """Every rank of a prediction has the same number of spans."""
    times = np.stack([step.spans[edge].reshape(len(step.steps), -1) for edge in ("start_ms", "end_ms")], 1)
    return bool((times == times[0]).all())
