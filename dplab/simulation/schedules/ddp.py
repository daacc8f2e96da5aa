"""torch's DistributedDataParallel, alone and under ZeroRedundancyOptimizer."""

from functools import lru_cache

from dplab.config.settings import Settings
from dplab.simulation.profile import Profile
from dplab.simulation.scheduler import Collective, Scheduler
from dplab.simulation.schedules.replicated import Bucketed


class Ddp(Bucketed):
    def __init__(self, profile: Profile, settings: Settings, world_size: int) -> None:
        super().__init__(profile, settings, world_size)
        casts = bool(settings.gradient_dtype)  # each costs about as much as a copy
        self.views = settings.gradient_as_bucket_view
        self.copies_in, self.copies_out = 1 + casts, (1 + casts) * (not self.views)
        if settings.find_unused_parameters and not settings.static_graph:  # which parameters were used
            self.after_buckets = [Collective("all_reduce", 4 * len(profile.parameters), "internal", "int32")]
        self._tables = {index: own for index, own in enumerate(profile.parameters) if profile.split and own.table}
        if self._tables:
            self._add_rows()

    def _add_rows(self) -> None:
        """As one more bucket. An untied table's rows are those of all micro-batches since the last."""
        profile, ranks = self.profile, self.world_size
        self.row_bytes = profile.row_bytes(ranks, ranks * self.settings.accumulate / self.settings.grad_syncs_per_step)
        dtype = next(iter(self._tables.values())).dtype
        self.all_reduces += (Collective("all_reduce", self.row_bytes, "gradients", dtype, len(self.buckets)),)
        self.buckets += (tuple(self._tables),)
        self.sizes += (self.row_bytes,)
        self.full_at.append(len(profile.backward))

    def hold(self, rank: Scheduler) -> None:
        super().hold(rank)
        rank.allocate(
            "gradients", self.views * sum(own.nbytes for own in self._tables.values() if own.table == "untied")
        )

    def staged_bytes(self, all_reduce: Collective) -> int:
        return all_reduce.nbytes * bool(self.settings.gradient_dtype)

    def forward(self, rank: Scheduler, *, first: bool) -> None:
        if self.settings.forward_sync_buffers and (first or not self.settings.no_sync):
            for nbytes in self.profile.buffer_bytes:
                rank.call(Collective("broadcast", nbytes, "buffers"))
        super().forward(rank, first=first)

    def backward(self, rank: Scheduler, *, first: bool, synchronised: bool) -> None:
        if synchronised and self._tables:
            rank.launch(
                Collective("all_reduce", sum(own.shape[0] for own in self._tables.values()), "row_mask", "uint8")
            )
        super().backward(rank, first=first, synchronised=synchronised)


@lru_cache(maxsize=4)
def partition(sizes: tuple[int, ...], ranks: int) -> list[list[int]]:
    """As ZeroRedundancyOptimizer shares out whole tensors: the largest first, each to the emptiest rank."""
    shares: list[list[int]] = [[] for _ in range(min(ranks, len(sizes)))]
    loads = [0] * len(shares)
    for size in sorted(sizes, reverse=True):
        emptiest = loads.index(min(loads))
        shares[emptiest].append(size)
        loads[emptiest] += size
    return shares


class Zero1(Ddp):
    def __init__(self, profile: Profile, settings: Settings, world_size: int) -> None:
        super().__init__(profile, settings, world_size)
        shares, dtype = partition(tuple(self.stepped), world_size), profile.parameters[0].dtype
        self.stepped = max(shares, key=sum)
        sizes = [*map(sum, shares), *[4] * (world_size - len(shares))]  # a rank without a tensor sends one element
        self._broadcasts = [Collective("broadcast", nbytes, "weights", dtype) for nbytes in sizes]

    def update(self, rank: Scheduler) -> None:
        super().update(rank)
        rank.price(self._broadcasts)
        rank.wait([rank.launch(broadcast, alone=True) for broadcast in self._broadcasts][-1])
