"""A rank's raw clock readings for one step, and the spans that they stand for.

Ranks only take readings; the kernel turns them into spans, where that costs the step nothing.
"""

import heapq
import math
from typing import NamedTuple

from dplab.core.tables import RankStep, Span

GLOO_THREADS = 2


class Stamps(NamedTuple):
    """Times are seconds on the host's monotonic clock."""

    step: int  # negative during warm-up
    phases: list[tuple[str, float]]  # each lasts until the next; the last entry marks the step's end
    # kind, index of its phase, bytes, whether it holds gradients, ready, start (None if unseen), end
    collectives: list[tuple[str, int, int, bool, float, float | None, float]]
    blocked: list[tuple[float, float]]
    gradients: list[float | None] | None  # for each parameter, on sampled steps
    loss: float
    samples: int
    peak_bytes: int
    provisional: bool  # DDP had not yet rebuilt its buckets
    overrun_s: float  # how much longer the real backend took than the emulated link allows
    clock_error_s: float


_NAMES = {
    ("broadcast", "forward"): "buffers",
    ("broadcast", "rebuild"): "bucket rebuild",
    ("all_reduce", "backward"): "unused-parameter map",
}


def to_rank_step(rank: int, stamps: Stamps, origin_s: float) -> RankStep:
    def ms(seconds: float) -> float:
        return (seconds - origin_s) * 1e3

    spans = []
    last_ready: dict[int, float] = {}
    last_end: dict[int, float] = {}
    buckets_launched: dict[int, int] = {}
    # gloo hands collectives, in order, to the first of its threads that is free.
    threads_free = [-math.inf] * GLOO_THREADS
    for order, (kind, phase, nbytes, gradients, ready, start, end) in enumerate(stamps.collectives):
        free = heapq.heapreplace(threads_free, end)
        start = min(max(ready, free) if start is None else start, end)
        name, bucket = _NAMES.get((kind, stamps.phases[phase][0]), kind), -1
        if gradients:
            number = buckets_launched[phase] = buckets_launched.get(phase, -1) + 1
            name, bucket = (f"provisional bucket {number}", -1) if stamps.provisional else (f"bucket {number}", number)
            last_ready[phase] = ready
            spans.append(Span("queued", name, ms(min(ready, start)), ms(start), nbytes, bucket, order))
        last_end[phase] = max(end, last_end.get(phase, end))
        spans.append(Span(kind, name, ms(start), ms(end), nbytes, bucket, order))

    for index, ((phase_name, start), (_, end)) in enumerate(zip(stamps.phases, stamps.phases[1:], strict=False)):
        if index in last_ready:
            spans.append(Span("backward", "backward", ms(start), ms(last_ready[index])))
            spans.append(Span("copy_out", "copy-out", ms(min(last_end[index], end)), ms(end)))
        elif phase_name == "clip":
            spans.append(Span("optimizer", "clip", ms(start), ms(end)))
        elif phase_name not in ("report", "rebuild"):
            spans.append(Span(phase_name, phase_name, ms(start), ms(end)))
    spans += [Span("blocked", "blocked", ms(start), ms(end)) for start, end in stamps.blocked]
    spans.sort(key=lambda span: span.start_ms)
    start, end = stamps.phases[0][1], stamps.phases[-1][1]
    return RankStep(rank, stamps.step, ms(start), ms(end), spans, stamps.loss, stamps.samples, stamps.peak_bytes)


def gradient_shares(stamps: Stamps) -> list[float]:
    """For each parameter, how far the step's last backward had come when its gradient was ready."""
    assert stamps.gradients is not None
    start = max(time for name, time in stamps.phases if name == "backward")
    end = max(ready for _, _, _, gradients, ready, _, _ in stamps.collectives if gradients)
    length = max(end - start, 1e-9)
    # DDP counts an unused parameter as ready from the start.
    return [0.0 if time is None else min(max((time - start) / length, 0.0), 1.0) for time in stamps.gradients]
