"""A rank's raw clock readings for one step, and the spans that they stand for.

Ranks only take readings; the controller turns them into spans, where that costs the step nothing.
"""

import heapq
import itertools
import math
from typing import NamedTuple

from dplab.timeline.tables import RankStep, Span


class StepRecord(NamedTuple):
    """Times are seconds on the host's monotonic clock."""

    step: int  # negative during warm-up
    phases: list[tuple[str, float]]  # each lasts until the next; the last entry marks the step's end
    # kind, index of its phase, bytes, bucket, and the times: bucket full (only on a bucket's first
    # collective), launched, started (None if unseen), ended
    collectives: list[tuple[str, int, int, int, float | None, float, float | None, float]]
    blocked: list[tuple[float, float]]
    gradients: list[float | None] | None  # for each parameter, on sampled steps
    loss: float
    samples: int
    peak_bytes: int
    provisional: bool  # DDP had not yet rebuilt its buckets
    overrun_s: float  # how much longer the real backend took than the emulated link allows
    clock_error_s: float
    at_once: int  # how many collectives the backend runs side by side
    batch_hash: int = 0
    weights_hash: int = 0
    norms: tuple[float, ...] = ()  # squared: of this rank's gradient, and of the average


_NAMES = {
    ("broadcast", "forward"): "buffers",
    ("broadcast", "rebuild"): "bucket rebuild",
    ("broadcast", "optimizer"): "weights",
    ("scatter", "optimizer"): "weights",
}
# The kind and name of a phase's span, where they are not the phase's own name.
_PHASE_SPANS = {"sync": ("copy_out", "copy"), "clip": ("optimizer", "clip"), "report": None, "rebuild": None}


def to_rank_step(rank: int, record: StepRecord, origin_s: float) -> RankStep:
    def ms(seconds: float) -> float:
        return (seconds - origin_s) * 1e3

    spans = []
    last_full: dict[int, float] = {}
    last_end: dict[int, float] = {}
    # NCCL runs collectives in order, and gloo hands them in order to the first of its threads that is free.
    threads_free = [-math.inf] * record.at_once
    # A loop's own collectives before forward may be left out on one rank, with its evaluation; so count from forward.
    leading = sum(record.phases[phase][0] == "data" and phase <= 1 for _, phase, *_ in record.collectives)
    for position, (kind, phase, nbytes, bucket, full, ready, start, end) in enumerate(record.collectives):
        order = position - leading - (position < leading)
        free = heapq.heapreplace(threads_free, end)
        start = min(max(ready, free) if start is None else start, end)
        name = _NAMES.get((kind, record.phases[phase][0]), kind)
        if bucket >= 0:
            name, bucket = (f"provisional bucket {bucket}", -1) if record.provisional else (f"bucket {bucket}", bucket)
        if full is not None:
            if kind == "all_reduce":
                last_full[phase] = full
            spans.append(Span("queued", name, ms(min(full, start)), ms(start), nbytes, bucket, order))
        last_end[phase] = max(end, last_end.get(phase, end))
        spans.append(Span(kind, name, ms(start), ms(end), nbytes, bucket, order))

    for index, ((phase_name, start), (following, end)) in enumerate(itertools.pairwise(record.phases)):
        # DDP waits and copies inside backward; the other strategies do it in a phase of their own.
        if phase_name == "backward" and index in last_full and following != "sync":
            spans.append(Span("backward", "backward", ms(start), ms(last_full[index])))
            spans.append(Span("copy_out", "copy-out", ms(min(last_end[index], end)), ms(end)))
        elif named := _PHASE_SPANS.get(phase_name, (phase_name, phase_name)):
            spans.append(Span(*named, ms(start), ms(end)))
    spans += [Span("blocked", "blocked", ms(start), ms(end)) for start, end in record.blocked]
    spans.sort(key=lambda span: span.start_ms)
    start, end = record.phases[0][1], record.phases[-1][1]
    return RankStep(
        rank,
        record.step,
        ms(start),
        ms(end),
        spans,
        record.loss,
        record.samples,
        record.peak_bytes,
        record.batch_hash,
        record.weights_hash,
    )


def gradient_shares(record: StepRecord) -> list[float]:
    """For each parameter, how far the step's last backward had come when its gradient was ready."""
    assert record.gradients is not None
    start = max(time for name, time in record.phases if name == "backward")
    end = max((full for _, _, _, _, full, *_ in record.collectives if full is not None), default=start)
    length = max(end - start, 1e-9)
    # DDP counts an unused parameter as ready from the start.
    return [0.0 if time is None else min(max((time - start) / length, 0.0), 1.0) for time in record.gradients]
