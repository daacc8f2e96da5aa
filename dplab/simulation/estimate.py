"""A one-rank Timeline from shapes alone, for a model too large to run here."""

from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.flop_counter import FlopCounterMode

from dplab import checks, workloads
from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.costs import buckets
from dplab.simulation.drawing import Round, draw_step
from dplab.simulation.replay import Replay, copied_out_ms
from dplab.timeline.memory import Memory, formula
from dplab.timeline.metadata import Hardware
from dplab.timeline.observations import ModelDescription
from dplab.timeline.timeline import Timeline
from dplab.tracing import torch_private
from dplab.training.batches import Batches
from dplab.training.memory_tracker import Activations
from dplab.training.model import build_module, describe, trainable
from dplab.training.step import HALVES, scalar_loss
from dplab.units import format_ms, format_number

# A pass over memory does no FLOPs but takes time: on recent GPUs a byte costs as much as about 100 FLOPs.
_FLOPS_PER_BYTE = 100
_COPY_PASSES = 2
_ADAM_PASSES = 7  # it reads weights, gradients and both moments, and writes three of them
_MOST_MEMORY_SHARE = 0.3


class _Count(NamedTuple):
    model: ModelDescription
    samples: int
    activations: int
    forward: int
    ready: dict[int, int]  # backward's FLOPs until each parameter's gradient, in the order of arrival


def estimate(
    workload: Workload | str, *, step_ms: float | None = None, tflops: float | None = None, autocast: str | None = None
) -> Timeline:
    """Share out one GPU's step by FLOP counts. Give the step's known time, or the TFLOP/s that it achieves."""
    if (step_ms is None) == (tflops is None):
        raise ValueError("Pass either step_ms, one GPU's known step time, or tflops, the TFLOP/s that it achieves.")
    stated = checks.amount("step_ms", step_ms, "ms") if tflops is None else checks.amount("tflops", tflops, "TFLOP/s")
    settings = Settings(steps=1, autocast=autocast)
    count = _count(workload, HALVES.get(settings.autocast or ""))
    flops = count.forward + max(count.ready.values())
    if not count.forward:
        raise ValueError("The model has no matrix product or convolution to count; measure it with lab.run.")
    total_ms = stated if tflops is None else flops / stated / 1e9

    parameters, order = count.model.parameters, list(count.ready)
    nbytes = np.array([parameter.nbytes for parameter in parameters], np.float64)
    passes = 2 * _COPY_PASSES + _ADAM_PASSES
    memory_share = min(1 / (1 + flops / (passes * _FLOPS_PER_BYTE * nbytes.sum())), _MOST_MEMORY_SHARE)
    ms_per_flop = total_ms * (1 - memory_share) / flops
    pass_ms_per_byte = total_ms * memory_share / passes / nbytes.sum()
    ready_ms = np.zeros(len(parameters))
    ready_ms[order] = np.array(list(count.ready.values())) * ms_per_flop
    ready_ms[order] += np.cumsum(nbytes[order]) * _COPY_PASSES * pass_ms_per_byte

    dtypes = " and ".join(dict.fromkeys(parameter.dtype for parameter in parameters))
    facts = count.model.facts(
        Hardware(1, "cuda", "", "an assumed GPU"),
        settings,
        origin="predicted",
        buckets=buckets.layout(parameters, order, settings),
        gradient_shares=tuple((ready_ms / ready_ms.max()).tolist()),
        memory=(Memory(activations=count.activations),),
        notes=(
            f"Estimated from shapes: {format_number(flops / 1e12)} TFLOP a step, scaled to {format_ms(total_ms)} "
            f"on one GPU; {memory_share:.0%} of that is assumed to go to copies and the optimizer.",
            f"Weights and gradients are {dtypes}, also when they are sent; autocast is {settings.autocast or 'off'}.",
        ),
    )
    facts = msgspec.structs.replace(facts, memory=(formula(facts),))
    full_ms = np.array([ready_ms[list(bucket)].max() for bucket in facts.buckets])
    alone = Replay(*[np.maximum.accumulate(full_ms)] * 2)
    sizes = np.array(facts.bucket_bytes(), np.float64)
    one = Round(
        data_ms=0.0,
        broadcasts=[],
        forward_ms=count.forward * ms_per_flop,
        quiet_backward_ms=ready_ms.max(),
        buckets=alone,
        nbytes=sizes,
        returns_ms=copied_out_ms(alone, sizes, _COPY_PASSES * pass_ms_per_byte),
        optimizer_ms=_ADAM_PASSES * pass_ms_per_byte * nbytes.sum(),
    )
    return Timeline(facts, draw_step(one, settings, [0], np.zeros((1, 3)), total_ms, count.samples))


def _count(given: Workload | str, autocast: torch.dtype | None) -> _Count:
    workloads.check(given)
    workload = workloads.create(given, "meta") if isinstance(given, str) else given
    meta = torch.device("meta")
    with torch.random.fork_rng([]):
        batch, samples = Batches(workload, 0, 1, Settings(), meta).next()
        with meta:
            module = build_module(workload)
    named = trainable(module)
    if not all(parameter.is_meta for parameter in named.values()):
        raise ValueError("The model holds real weights; pass a factory that builds it, from its config if need be.")
    ready: dict[int, int] = {}
    saved = Activations()
    counter = FlopCounterMode(display=False)

    def on_gradient(index: int, _: object) -> None:
        ready[index] = counter.get_total_flops() - forward

    try:
        with meta, torch_private.shapes_only(autocast), counter:
            hooks = [
                p.register_post_accumulate_grad_hook(partial(on_gradient, i)) for i, p in enumerate(named.values())
            ]
            with saved:
                loss = scalar_loss(workload.loss(module, batch))
            forward = counter.get_total_flops()
            # As an edge, or the modes above would be off while checkpointed layers run again.
            torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
    except (RuntimeError, NotImplementedError) as error:
        raise ValueError(
            f"The model cannot run on shapes alone ({str(error).splitlines()[0]}). Remove what depends on values, "
            "such as .item() or routing, or measure a smaller one with lab.run."
        ) from error
    for hook in hooks:
        hook.remove()
    module.zero_grad()
    if unused := [name for index, name in enumerate(named) if index not in ready]:
        raise ValueError(f"No gradient reached {unused[0]}; freeze it with requires_grad_(False).")
    return _Count(describe(module, workload.name), samples, saved.nbytes, forward, ready)
