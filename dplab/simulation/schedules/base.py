"""What all schedules share. It mirrors training/step.py."""

import importlib
from collections.abc import Sequence

from dplab.config.settings import Settings
from dplab.costs.buckets import Layout
from dplab.simulation.profile import Profile
from dplab.simulation.scheduler import Scheduler


class Schedule:
    buckets: Layout = ()
    row_bytes: int | None = None

    def __init__(self, profile: Profile, settings: Settings, world_size: int) -> None:
        self.profile, self.settings, self.world_size = profile, settings, world_size

    def step(self, rank: Scheduler) -> None:
        settings = self.settings
        rank.allocate("other", self.profile.other_bytes)
        self.hold(rank)
        for index in rank.repeat(settings.accumulate, last_differs=settings.no_sync):
            rank.phase("data")
            rank.compute(self.profile.data_ms)
            rank.phase("forward")
            self.forward(rank, first=index == 0)
            rank.phase("backward")
            self.backward(rank, first=index == 0, synchronised=index == settings.accumulate - 1 or not settings.no_sync)
            rank.free("activations", rank.held["activations"])
        rank.phase("optimizer")
        self.update(rank)
        rank.phase("")

    def hold(self, rank: Scheduler) -> None:
        """Allocate what outlives a step."""
        raise NotImplementedError

    def forward(self, rank: Scheduler, *, first: bool) -> None:
        rank.run(self.profile.forward, 0, len(self.profile.forward))

    def backward(self, rank: Scheduler, *, first: bool, synchronised: bool) -> None:
        raise NotImplementedError

    def update(self, rank: Scheduler) -> None:
        raise NotImplementedError

    def step_optimizer(self, rank: Scheduler, sizes: Sequence[float]) -> None:
        """On tensors of these bytes."""
        update, total = self.profile.update, sum(sizes)
        # A loop's temporaries of one tensor outlive those of the next, which a single tensor does not have.
        of_largest = update.temporaries_of_largest if len(sizes) > 1 else min(update.temporaries_of_largest, 2)
        nbytes = update.temporaries * total + of_largest * max(sizes, default=0)
        rank.borrow(nbytes, update.ms * total / self.profile.trained_bytes)

    def copies_ms(self, count: float, nbytes: float) -> float:
        return count * nbytes * self.profile.copy_ms_per_byte


def schedule_of(profile: Profile, settings: Settings, world_size: int) -> Schedule:
    module, _, name = settings.spec.schedule.rpartition(".")
    own: type[Schedule] = getattr(importlib.import_module(module, __package__), name)
    return own(profile.under(settings), settings, world_size)
