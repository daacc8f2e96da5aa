"""The strategies that keep a whole replica on each rank, and all-reduce its gradients."""

import itertools
from collections.abc import Sequence

from dplab.config.settings import Settings
from dplab.costs import buckets
from dplab.simulation.profile import Profile
from dplab.simulation.scheduler import Collective, Scheduler
from dplab.simulation.schedules.base import Schedule
from dplab.units import FULL_DTYPES


class Replicated(Schedule):
    def __init__(self, profile: Profile, settings: Settings, world_size: int) -> None:
        super().__init__(profile, settings, world_size)
        cutting = settings.strategy, settings.caps_mb, settings.rebuilds_buckets, settings.gradient_dtype
        if (key := (Replicated, *cutting)) not in profile.memo:
            profile.memo[key] = self._cut()
        self.buckets, self.stepped, self.sizes, self.all_reduces = profile.memo[key]

    def _cut(self) -> tuple[buckets.Layout, Sequence[int], tuple[int, ...], tuple[Collective, ...]]:
        settings, parameters = self.settings, self.profile.parameters
        layout = buckets.layout(parameters, self.profile.ready_order, settings)
        half = FULL_DTYPES.get(settings.gradient_dtype)
        own = [parameter.nbytes for parameter in parameters]
        sent = [parameter.sent_bytes(settings, 1) for parameter in parameters] if half else own
        all_reduces = tuple(
            Collective(
                "all_reduce",
                sum(map(sent.__getitem__, bucket)),
                "gradients",
                half or parameters[bucket[0]].dtype,
                index,
            )
            for index, bucket in enumerate(layout)
        )
        return layout, own, tuple(sum(map(own.__getitem__, bucket)) for bucket in layout), all_reduces

    def hold(self, rank: Scheduler) -> None:
        profile = self.profile
        rank.price(self.all_reduces)
        rank.allocate("parameters", profile.trained_bytes + sum(own.nbytes for own in profile.frozen))
        rank.allocate("optimizer", profile.update.state * sum(self.stepped))

    def whole_backward(self, rank: Scheduler, *, first: bool, owner: str = "gradients") -> None:
        rank.run(self.profile.backward, 0, len(self.profile.backward), owner * first)

    def update(self, rank: Scheduler) -> None:
        self.step_optimizer(rank, self.stepped)


class Naive(Replicated):
    def backward(self, rank: Scheduler, *, first: bool, synchronised: bool) -> None:
        self.whole_backward(rank, first=first)
        if synchronised:
            rank.phase("copy_out", "copy")
            for all_reduce in self.all_reduces:
                rank.allocate("buckets", all_reduce.nbytes)
                rank.compute(self.copies_ms(2 - self.profile.paid_copies, all_reduce.nbytes))
                rank.call(all_reduce)
                rank.compute(self.copies_ms(1, all_reduce.nbytes))
                rank.free("buckets", all_reduce.nbytes)


class Bucketed(Replicated):
    """Each bucket is all-reduced as soon as backward has filled it. The gradients are views of the buckets."""

    views = True
    copies_in, copies_out = 1.0, 0.0
    lasting = True  # buckets outlive a step
    after_buckets: Sequence[Collective] = ()  # that backward also waits for

    def __init__(self, profile: Profile, settings: Settings, world_size: int) -> None:
        super().__init__(profile, settings, world_size)
        # For each bucket, how many segments of backward have run when it can be launched.
        ready_at = (max(map(profile.ready_at.__getitem__, bucket)) for bucket in self.buckets)
        self.full_at = list(itertools.accumulate(ready_at, max))

    def hold(self, rank: Scheduler) -> None:
        super().hold(rank)
        rank.allocate("gradients" if self.views else "buckets", sum(self.sizes) * self.lasting)

    def staged_bytes(self, all_reduce: Collective) -> int:
        """What a bucket needs only while it is under way."""
        return 0 if self.lasting else all_reduce.nbytes

    def backward(self, rank: Scheduler, *, first: bool, synchronised: bool) -> None:
        if not synchronised:
            return self.whole_backward(rank, first=first, owner="temporaries" if self.views else "gradients")
        backward = self.profile.backward
        owner, accumulated = (
            "gradients" * (first and not self.views),
            self.views and self.settings.no_sync and not first,
        )
        copies, alone = self.copies_in - self.profile.paid_copies, len(self.buckets) == 1
        done, ends = 0, []
        for all_reduce, nbytes, until in zip(self.all_reduces, self.sizes, self.full_at, strict=True):
            rank.run(backward, done, until, owner, self.copies_ms(copies, nbytes))
            if accumulated:
                rank.free("temporaries", nbytes)
            if staged := self.staged_bytes(all_reduce):
                rank.allocate("buckets", staged)
            done = until
            ends.append(rank.launch(all_reduce, alone=alone))
        if done < len(backward):
            rank.run(backward, done, len(backward), owner)
        ends[-1] = max([ends[-1], *(rank.launch(own, alone=True) for own in self.after_buckets)])
        rank.phase("")
        for all_reduce, nbytes, end in zip(self.all_reduces, self.sizes, ends, strict=True):
            rank.wait(end)
            if all_reduce is self.all_reduces[-1]:
                rank.phase("copy_out", "copy-out")
            rank.delay(self.copies_ms(self.copies_out, nbytes))
        return rank.free("buckets", sum(map(self.staged_bytes, self.all_reduces)))


class HorovodStyle(Bucketed):
    views = lasting = False
    copies_in, copies_out = 2.0, 1.0
