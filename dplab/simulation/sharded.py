"""FSDP's step: each block's weights are gathered before it runs, and its gradients scattered after."""

from collections import defaultdict
from typing import NamedTuple

from dplab.config.settings import Settings
from dplab.costs.buckets import Layout
from dplab.simulation.profile import Profile
from dplab.simulation.replay import Network
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import Span

_ROOT = -1


class _Unit(NamedTuple):
    members: tuple[int, ...]
    nbytes: int
    share: float  # of forward's time, and of backward's


class _Schedule:
    """One rank's compute and its link."""

    def __init__(self, network: Network, blocking: bool) -> None:
        self.network, self.blocking = network, blocking
        self.now = self.link_free = 0.0
        self.spans: list[Span] = []
        self._order = 0

    def span(self, kind: str, since: float) -> None:
        self.spans.append(Span(kind, kind, since, self.now))

    def launch(self, kind: str, nbytes: int, bucket: int = -1) -> float:
        if not nbytes or (self.network.world_size == 1 and kind != "all_reduce"):
            return self.now
        # gloo's reduce-scatter sends as much as an all-reduce.
        ms = float(self.network.times_ms("all_reduce" if self.blocking and bucket >= 0 else kind, nbytes))
        start = max(self.now, self.link_free)
        self.link_free = end = start + ms
        about = (nbytes, bucket, self._order)
        name = f"bucket {bucket}" if bucket >= 0 else kind
        self.spans += [Span("queued", name, self.now, start, *about)] * (bucket >= 0)
        self.spans.append(Span(kind, name, start, end, *about))
        self._order += 1
        if self.blocking:
            self.wait(end)
        else:
            self.now += self.network.launch_ms + self.network.contention.lost_share * ms
        return end

    def wait(self, until: float) -> None:
        if until > self.now:
            self.spans.append(Span("blocked", "blocked", self.now, until))
            self.now = until


def _units(facts: RunMetadata, profile: Profile, settings: Settings, ranks: int) -> tuple[list[_Unit], _Unit]:
    """The blocks in the order of backward, and the root."""
    members = defaultdict(list)
    for index, parameter in enumerate(facts.parameters):
        members[parameter.block].append(index)
    done = {
        block: profile.ready_ms[own].max() / profile.backward_ms for block, own in members.items() if block != _ROOT
    }
    order = sorted(done, key=lambda block: (done[block], -block))
    marks = [0.0, *(done[block] for block in order), 1.0]
    *blocks, root = (
        _Unit(
            tuple(members[block]),
            sum(facts.parameters[i].sent_bytes(settings, ranks) for i in members[block]),
            end - start,
        )
        for block, start, end in zip([*order, _ROOT], marks, marks[1:], strict=False)
    )
    return blocks, root


def sharded_step(
    facts: RunMetadata, profile: Profile, settings: Settings, network: Network, slowdown: float
) -> tuple[Layout, list[Span], float]:
    """The buckets, the slowest rank's spans, and their length."""
    if facts.frozen_bytes > 0.01 * facts.trained_bytes:
        raise ValueError(
            f"FSDP also gathers frozen weights, which this run does not list; measure {settings.strategy}."
        )
    blocks, root = _units(facts, profile, settings, network.world_size)
    # On a CPU, FSDP has no streams: each collective blocks.
    schedule = _Schedule(network, blocking=facts.hardware.device == "cpu")

    def run(units: list[_Unit], sizes: list[int], phase_ms: float, *, scatter: bool) -> None:
        """The next unit's weights, of `sizes` bytes, are fetched while this one runs."""
        arriving = schedule.launch("all_gather", sizes[0])
        for number, (unit, following) in enumerate(zip(units, [*sizes[1:], 0], strict=True)):
            schedule.wait(arriving)
            arriving = schedule.launch("all_gather", following)
            schedule.now += unit.share * phase_ms * slowdown + sizes[number] * profile.copy_ms_per_byte
            if scatter:
                schedule.launch("reduce_scatter", unit.nbytes, number)

    for micro_batch in range(settings.accumulate):
        began, schedule.now = schedule.now, schedule.now + profile.data_ms * slowdown
        schedule.span("data", began)
        began, forward = schedule.now, [root, *blocks[::-1]]
        run(forward, [unit.nbytes for unit in forward], profile.forward_ms, scatter=False)
        schedule.span("forward", began)
        began, again = schedule.now, [unit.nbytes * (settings.spec.stage == 3) for unit in blocks]
        last = micro_batch == settings.accumulate - 1
        run([*blocks, root], [*again, 0], profile.backward_ms, scatter=last or not settings.no_sync)
        schedule.wait(schedule.link_free)
        schedule.span("backward", began)
    began = schedule.now
    schedule.wait(schedule.launch("all_reduce", 4 if settings.max_grad_norm else 0))
    schedule.now += profile.optimizer_ms / network.world_size
    schedule.span("optimizer", began)
    layout = tuple(unit.members for unit in (*blocks, root) if unit.members)
    return layout, sorted(schedule.spans, key=lambda span: span.start_ms), schedule.now
