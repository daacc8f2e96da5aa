"""Timing steps with the tracer off, on a model whose weights must stay as they are."""

import itertools
from collections.abc import Callable
from statistics import median

import torch

from dplab.runtime.worker.rank_context import RankContext
from dplab.tracing.torch_private import local_part
from dplab.training.job import Job

_STEPS_FOR_A_CHECK = 8  # of whether to stop: ranks meet at its lock, which would lengthen the median step


def time_untraced(
    context: RankContext, job: Job, step: Callable[[], None], count: int, steps_before: int
) -> list[float]:
    """The ms of `count` steps, after one that brings the ranks back into step. Empty if the data has changed."""
    assert job.strategy
    with torch.no_grad():
        weights = [local_part(own).to("cpu", copy=True) for own in job.strategy.weights()]
        buffers = [own.clone() for own in job.module.buffers()]
    clock, marks, fetched = context.clock, [], job.batches.fetch_s
    first_fetch_ms = 1e3 * median(fetched)
    fetched.clear()
    context.progress.begin_step(-1, traced=False)
    for done in range(count + 1):
        if done % _STEPS_FOR_A_CHECK == 0 and not context.shared.may_start(steps_before + done):
            break
        step()
        marks.append(clock.mark())
    if marks:
        clock.wait(marks[-1])
    times = [clock.read(mark) for mark in marks]
    clock.release(marks)
    with torch.no_grad():
        for own, saved in zip(job.strategy.weights(), weights, strict=True):
            local_part(own).copy_(saved)
        for own, saved in zip(job.module.buffers(), buffers, strict=True):
            own.data = saved
    step_ms = [(end - start) * 1e3 for start, end in itertools.pairwise(times)]
    if job.batches.ran_out or not step_ms:
        return []
    # Batches that come from a cache the second time would make a step that the job never takes.
    saved_ms = first_fetch_ms - 1e3 * median(fetched)
    cached = saved_ms > 0.2 * first_fetch_ms and saved_ms * len(fetched) > 0.02 * sum(step_ms)
    return [] if cached else step_ms
