"""Turns a schedule's compute, collectives, allocations and frees into one rank's spans and memory over time."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dplab.simulation.network import Cost, Network, Ranks
from dplab.simulation.profile import Pass
from dplab.timeline.memory import OWNERS

_LEAST_SPEED = 0.1  # of compute beside a collective


class Collective(NamedTuple):
    kind: str
    nbytes: int
    purpose: str
    dtype: str = ""
    bucket: int = -1
    ranks: Ranks | None = None  # all, by default


class Repeat(NamedTuple):
    """What lies between the two marks, each a time and the lengths of the lists then, comes `count` more times."""

    start: tuple[float, int, int, int]
    end: tuple[float, int, int, int]
    count: int  # type: ignore[assignment]


class Scheduler:
    """Collectives run one at a time on each level of the link, in order, and slow the compute beside them.

    It is the slowest rank, unless it follows a `leader`, whose collectives then end its own. Only with `detail`
    does it keep spans and the course of memory. Without `memory` it skips the activations, to save time.
    """

    def __init__(
        self,
        network: Network,
        *,
        speeds: Iterable[float] = (1.0, 1.0, 1.0),
        detail: bool = False,
        memory: bool = True,
        leader: Scheduler | None = None,
        is_root: bool = True,
        costs: dict[tuple[str, int, Ranks | None], Cost] | None = None,
    ) -> None:
        self.network, self.detail, self.now = network, detail, 0.0
        self._memory = memory
        self.world = Ranks(network.world_size)
        self._leader, self._is_root, self._costs = leader, is_root, {} if costs is None else costs
        self._stretches = dict(zip(("data", "forward", "backward"), speeds, strict=True))
        self._phase, self._name, self._since, self._stretch = "", "", 0.0, 1.0
        self._free_at = {False: 0.0, True: 0.0}
        self._running: list[tuple[float, float]] = []  # each one's end, and the speed of compute until then
        self._launch_ms, self._owed_ms, self._idle = network.launch_ms, 0.0, network.idle
        self.has_work_of_root = False
        self.tail_ms = 0.0  # from when the latest bucket was ready until it had been reduced
        self.sizes: set[int] = set()  # of the collectives that carry gradients or weights
        self.busy_ms: defaultdict[str, float] = defaultdict(float)
        self.spans: list[tuple[str, str, float, float]] = []
        self.sent: list[tuple[Collective, float, float, float]] = []  # when it was ready, began and ended
        self.ends: list[tuple[float, float]] = []
        self.repeats: list[Repeat] = []
        self.held = dict.fromkeys(OWNERS, 0.0)
        self.most = dict(self.held)
        self.at_phase: dict[str, dict[str, float]] = {}  # what was held when each last began
        self.total = self.peak = 0.0
        self.peak_at: tuple[float, str, int | None, dict[str, float]] = 0.0, "", None, self.held
        self.course: list[tuple[float, ...]] = []
        self._block: int | None = None

    # Compute

    def phase(self, kind: str, name: str = "") -> None:
        """An empty `kind` begins time that no span covers."""
        if self.detail and self._phase:
            self.spans.append((self._phase, self._name, self._since, self.now))
        self.busy_ms[self._phase] += self.now - self._since
        self._phase, self._name, self._since, self._block = kind, name or kind, self.now, None
        self._stretch, self.at_phase[kind] = self._stretches.get(kind, 1.0), dict(self.held)

    def compute(self, ms: float) -> None:
        remaining, running = max(ms * self._stretch + self._owed_ms, 0.0), self._running
        self._owed_ms = 0.0
        while running:
            end, speed = running[0]
            if (possible := (end - self.now) * speed) > remaining:
                self.now += remaining / speed
                return
            if possible > 0:
                self.now, remaining = end, remaining - possible
            del running[0]
        self.now += remaining

    def compute_on_root(self, ms: float) -> None:
        self.has_work_of_root = True
        self.compute(ms * self._is_root)

    def delay(self, ms: float) -> None:
        """Time that no collective lengthens."""
        self.now += max(ms, 0.0)

    def run(self, own: Pass, first: int, end: int, gradients: str = "", extra_ms: float = 0.0) -> None:
        """Those segments. Their gradients go to the owner `gradients`, or else are freed at once."""
        if first >= end:
            return self.compute(extra_ms)
        if (
            self.detail and end - first > 1 and (cuts := own.cuts_within(first, end))
        ):  # so that the course of memory has its shape
            for start, stop in zip([first, *cuts], [*cuts, end], strict=True):
                self.run(own, start, stop, gradients, extra_ms * (stop - start) / (end - first))
            return None
        began = self.now
        self.compute(own.elapsed_ms[end] - own.elapsed_ms[first] + extra_ms)
        if not self._memory:
            return None
        (kept, produced), tops = own.levels, own.tops[bool(gradients)]
        top = tops[first] if end - first == 1 else max(tops[first:end])
        rise = top - kept[first] - produced[first] * bool(gradients)
        if self.detail or self.total + rise > self.peak:
            at = tops.index(top, first, end)
            held, self._block = dict(self.held), own.blocks[at]
            held["activations"] += kept[at] - kept[first]
            held[gradients or "gradients"] += (produced[at] - produced[first]) * bool(gradients)
            held["temporaries"] += self.total + rise - sum(held.values())
            self._note(began + (self.now - began) * (at - first + 0.5) / (end - first), held, self.total + rise)
        self._block = own.blocks[end - 1]
        if gradients:
            self.held[gradients] += produced[end] - produced[first]
            self.total += produced[end] - produced[first]
        return self.allocate("activations", kept[end] - kept[first])

    def repeat(self, count: int, *, last_differs: bool) -> Iterator[int]:
        """Yields the numbers of micro-batches. The second stands for all that are like it."""
        more = count - 2 - last_differs
        for index in sorted({0, min(1, count - 1), (count - 1) * last_differs}):
            self.phase("")
            start, busy = self._mark(), dict(self.busy_ms)
            yield index
            if index == 1 and more > 0:
                self.phase("")
                self.repeats.append(Repeat(start, self._mark(), more))
                for kind, ms in self.busy_ms.items():
                    self.busy_ms[kind] += (ms - busy.get(kind, 0.0)) * more
                self.now = self._since = self.now + (self.now - start[0]) * more

    def _mark(self) -> tuple[float, int, int, int]:
        return self.now, len(self.spans), len(self.sent), len(self.course)

    # Collectives

    def price(self, collectives: Iterable[Collective]) -> None:
        """Ahead of `launch`, since many at once cost no more than one."""
        unknown = defaultdict(set)
        for kind, nbytes, _, _, _, ranks in collectives:
            if (kind, nbytes, ranks) not in self._costs:
                unknown[kind, ranks].add(nbytes)
        for (kind, ranks), sizes in unknown.items():
            costs = self.network.costs(kind, list(sizes), ranks or self.world)
            self._costs.update(((kind, size, ranks), cost) for size, cost in zip(sizes, costs, strict=True))

    def launch(self, collective: Collective, *, ready: float | None = None, alone: bool = False) -> float:
        """Returns its end, for `wait`. `ready` is when its input is, if not now; `alone`, that no compute follows."""
        if (cost := self._costs.get(key := (collective.kind, collective.nbytes, collective.ranks))) is None:
            self.price([collective])
            cost = self._costs[key]
        ready, level = self.now if ready is None else ready, not collective.ranks
        level = level or self.network.crosses_nodes(collective.ranks or self.world)
        free = self._free_at[level]
        start = max(ready, free)
        if self._leader:
            end, speed = self._leader.ends[len(self.ends)]
            end = max(end, start)
        else:
            slower_ms = 0.0 if alone or self._idle else self.network.contention.slower_ms
            end = max(ready + cost.alone_ms + slower_ms, free + cost.queued_ms if free > ready else 0.0)
            speed = max(1 - cost.lost_ms / max(end - start, 1e-9), _LEAST_SPEED)
        self._free_at[level] = end
        if collective.purpose in ("gradients", "weights"):
            self.sizes.add(collective.nbytes)
            self.tail_ms = end - ready if collective.bucket >= 0 else self.tail_ms
        if not alone:
            # If the host was ahead, it has already run beside some compute.
            self._owed_ms += self._launch_ms + (1 - speed) * max(min(self.now, end) - start, 0.0)
            bisect.insort(self._running, (end, speed))
        if self.detail:
            self.sent.append((collective, ready, start, end))
            self.ends.append((end, speed))
        return end

    def wait(self, end: float) -> None:
        if end > self.now:
            self._owed_ms = 0.0
            if self._phase:
                self.busy_ms[self._phase] -= end - self.now
                self.spans += [("blocked", "blocked", self.now, end)] * self.detail
            self.now = end

    def call(self, collective: Collective) -> float:
        """A collective that blocks."""
        self.wait(self.launch(collective, alone=True))
        return self.now

    # Memory

    def allocate(self, owner: str, nbytes: float) -> None:
        held = self.held
        held[owner] += nbytes
        self.total += nbytes
        if held[owner] > self.most[owner]:
            self.most[owner] = held[owner]
        if nbytes and (self.detail or self.total > self.peak):
            self._note(self.now, held, self.total)

    def free(self, owner: str, nbytes: float) -> None:
        self.held[owner] -= nbytes
        self.total -= nbytes
        if self.detail and nbytes:
            self._note(self.now, self.held, self.total)

    def borrow(self, nbytes: float, ms: float = 0.0) -> None:
        """Temporaries, for so much compute."""
        self.allocate("temporaries", nbytes)
        if ms:
            self.compute(ms)
        self.free("temporaries", nbytes)

    def _note(self, ms: float, held: dict[str, float], total: float) -> None:
        if total > self.peak + 0.5:
            self.peak, self.peak_at = total, (ms, self._phase, self._block, dict(held))
        if self.detail:
            self.course.append((ms, *held.values()))
