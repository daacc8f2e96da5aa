"""A rank's raw clock readings for one step, and the spans that they stand for.

The step only takes readings. The controller, or a recording's writer thread, turns them into spans.
"""

import heapq
import itertools
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from dplab.timeline.lookups import Lookups
from dplab.timeline.tables import ALL_RANKS, PAUSES, ROW_MASK, Event, Group, RankStep, Span


class Phase(NamedTuple):
    """It lasts until the next. Times are seconds on the host's monotonic clock."""

    name: str
    start_s: float
    host_s: float = 0.0  # when the host got here, which may be long before the device


class HostEvent(NamedTuple):
    at_s: float
    kind: str
    value: float
    name: str = ""


class CollectiveRecord(NamedTuple):
    kind: str
    phase: int  # its index in the step
    nbytes: int
    bucket: int
    full_s: float | None  # only on a bucket's first collective
    ready_s: float
    start_s: float | None  # None: derived from the group's queue
    end_s: float | None  # None: not seen before the step was read
    group: Group = ALL_RANKS
    dtype: str = ""
    purpose: str = ""
    peer: int = -1
    blocks_host: bool = False
    at_once: int = 1  # how many collectives its group runs side by side
    site: str = ""


class StepRecord(NamedTuple):
    step: int  # negative during warm-up
    traced: bool  # else `collectives` has only those that blocked the host
    phases: list[Phase]  # the last marks the step's end
    collectives: list[CollectiveRecord]
    blocked: list[tuple[float, float]]
    gradients: list[float | None] | None  # for each parameter, on sampled steps
    loss: float
    samples: int
    peak_bytes: int
    provisional: bool  # DDP had not yet rebuilt its buckets
    overrun_s: float  # how much longer the real backend took than the emulated link allows
    clock_error_s: float
    batch_hash: int = 0
    weights_hash: int = 0
    norms: tuple[float, ...] = ()  # squared: of this rank's gradient, and of the average
    tokens: int = 0
    has_loss: bool = False
    on_gpu: bool = False
    events: Sequence[HostEvent] = ()
    lookups: Sequence[Lookups] = ()

    @property
    def seconds(self) -> float:
        return self.phases[-1].start_s - self.phases[0].start_s


_NAMES = {
    ("broadcast", "buffers"): "buffers",
    ("broadcast", "internal"): "bucket rebuild",
    ("broadcast", "weights"): "weights",
    ("scatter", "weights"): "weights",
    ("all_reduce", "row_mask"): ROW_MASK,
}
# The kind and name of a phase's span, where they are not the phase's own name.
_PHASE_SPANS = {
    "sync": ("copy_out", "copy"),
    "clip": ("optimizer", "clip"),
    "no_grad": ("forward", "no_grad"),
    **{name: ("data", name) for name in ("loader", "loader start")},
    **{name: ("setup", name) for name in ("start-up", "shut-down")},
    "report": None,
    "rebuild": None,
}


def _kind_of(phase: Phase) -> str:
    return (_PHASE_SPANS.get(phase.name) or (phase.name,))[0]


def joined(first: StepRecord, second: StepRecord) -> StepRecord:
    """A step that went on after it had been ended. Its samples and losses are the first part's."""
    shift = len(first.phases) - 1
    return first._replace(
        phases=first.phases[:-1] + second.phases,
        collectives=first.collectives + [own._replace(phase=own.phase + shift) for own in second.collectives],
        blocked=first.blocked + second.blocked,
        peak_bytes=second.peak_bytes,
        provisional=first.provisional or second.provisional,
        events=[*first.events, *second.events],
    )


def _sequence_numbers(record: StepRecord) -> Iterator[int]:
    """Each collective's place in its group and step; for a send or receive, among those between its two ranks.

    A rank may miss collectives before forward, as at the start of a recording. So forward's first is 0.
    """

    def channel(own: CollectiveRecord) -> Hashable:
        return (own.group, own.kind, own.peer) if own.kind in ("send", "recv") and own.bucket < 0 else own.group

    forward = next((index for index, phase in enumerate(record.phases) if phase.name == "forward"), 0)
    leading = Counter(channel(own) for own in record.collectives if own.phase < forward)
    seen = Counter[Hashable]()
    for own in record.collectives:
        position = seen[key := channel(own)]
        seen[key] += 1
        yield position - leading[key] - (position < leading[key])


def to_rank_step(rank: int, record: StepRecord, origin_s: float, own_code: str = "data") -> RankStep:
    """`own_code` names the time between steps: "loop" if the batches are known to be fetched elsewhere."""

    def ms(seconds: float) -> float:
        return (seconds - origin_s) * 1e3

    spans, phases = [], record.phases
    last_full: dict[int, float] = {}
    last_end: dict[int, float] = {}
    # NCCL runs a group's collectives in order, and gloo hands them in order to the first of its threads that is free.
    free_at: defaultdict[Group, list[float]] = defaultdict(list)
    for own, order in zip(record.collectives, _sequence_numbers(record) if record.collectives else (), strict=True):
        waited_in_cpp = own.kind == "broadcast" and own.purpose in ("buffers", "internal")  # by DDP, at once
        if _kind_of(phases[own.phase]) in PAUSES:
            own = own._replace(purpose="pause", bucket=-1, full_s=None)
        following = phases[min(own.phase + 1, len(phases) - 1)]  # another thread's may come as the step ends
        # DDP waits for its buckets inside backward, so a stamp that comes later was only slow to be taken.
        awaited = (
            own.bucket >= 0
            and phases[own.phase].name == "backward"
            and following.name != "sync"
            and own.start_s is None
        )
        end = following.start_s if own.end_s is None else min(own.end_s, following.start_s) if awaited else own.end_s
        start = own.ready_s if own.start_s is None else own.start_s
        if own.start_s is None and own.peer < 0:
            threads = free_at[own.group]
            threads += [-math.inf] * (own.at_once - len(threads))
            start = max(start, heapq.heapreplace(threads, end))
        start, name, bucket = min(start, end), _NAMES.get((own.kind, own.purpose), own.kind), own.bucket
        if bucket >= 0:
            name, bucket = (f"provisional bucket {bucket}", -1) if record.provisional else (f"bucket {bucket}", bucket)
        about = own.nbytes, bucket, order, own.group, own.dtype, own.purpose, own.peer, own.site
        span = Span(own.kind, name, ms(start), ms(end), *about)
        if own.full_s is not None:
            if own.kind == "all_reduce":
                last_full[own.phase] = own.full_s
            spans.append(span._replace(kind="queued", start_ms=ms(min(own.full_s, start)), end_ms=ms(start)))
        last_end[own.phase] = max(end, last_end.get(own.phase, end))
        spans.append(span)
        if waited_in_cpp:
            spans.append(Span("blocked", "blocked", ms(own.ready_s), ms(end)))

    for index, ((name, start, _), (following_name, end, _)) in enumerate(itertools.pairwise(phases)):
        # DDP waits and copies inside backward; the other strategies do it in a phase of their own.
        if index in last_full and name == "backward" and following_name != "sync":
            spans.append(Span("backward", "backward", ms(start), ms(last_full[index])))
            spans.append(Span("copy_out", "copy-out", ms(min(last_end[index], end)), ms(end)))
        elif named := _PHASE_SPANS.get(name, (name, own_code if name == "data" else name)):
            spans.append(Span(*named, ms(start), ms(end)))
    spans += [Span("blocked", "blocked", ms(start), ms(end)) for start, end in record.blocked]
    spans.sort(key=lambda span: span.start_ms)
    numbers = record.loss, record.samples, record.peak_bytes, record.batch_hash, record.weights_hash
    start_ms, end_ms, events = ms(phases[0].start_s), ms(phases[-1].start_s), _events(record)
    return RankStep(rank, record.step, start_ms, end_ms, spans, *numbers, record.traced, record.tokens, events)


def _events(record: StepRecord) -> list[Event]:
    """Each in the phase that the host was in."""
    if not (record.events or (record.on_gpu and record.traced)):
        return []
    phases, totals = record.phases[:-1], defaultdict[tuple[str, str, str], float](float)
    for own in record.events:
        phase = phases[max(bisect_right(phases, own.at_s, key=lambda phase: phase.host_s) - 1, 0)]
        totals[own.kind, _kind_of(phase), own.name] += own.value
    events = [Event(kind, phase, value, name) for (kind, phase, name), value in totals.items()]
    for phase, following in itertools.pairwise(record.phases) if record.on_gpu and record.traced else ():
        if phase.name in ("forward", "backward", "optimizer"):
            events.append(Event("lead", phase.name, (following.start_s - following.host_s) * 1e3))
    return events


def phases_with_hidden_waits(record: StepRecord) -> set[str]:
    """Those of a traced step that may wait for collectives which a step that is not traced would not show."""
    unseen = (own for own in record.collectives if not own.blocks_host and own.purpose not in ("internal", "row_mask"))
    return {_kind_of(record.phases[own.phase]) for own in unseen} & {"data", "forward", "optimizer"}


def gradient_shares(record: StepRecord) -> list[float]:
    """For each parameter, how far the step's last backward had come when its gradient was ready."""
    assert record.gradients is not None
    start = max(phase.start_s for phase in record.phases if phase.name == "backward")
    end = max((own.full_s for own in record.collectives if own.full_s is not None), default=start)
    length = max(end - start, 1e-9)
    # DDP counts an unused parameter as ready from the start.
    return [0.0 if time is None else min(max((time - start) / length, 0.0), 1.0) for time in record.gradients]
