"""What one run says about the model itself, with the effects of its own strategy, link and buckets taken out."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dplab.config.settings import Settings
from dplab.costs.gpus import SOME_DEVICE, gpu_called
from dplab.costs.link import Contention
from dplab.simulation import link_fit
from dplab.simulation.basis import Basis, simulated
from dplab.simulation.drawing import held_by
from dplab.simulation.network import Network
from dplab.simulation.profile import ROOT, Pass, Profile, Update, gradient_bytes
from dplab.simulation.steady import steady_steps
from dplab.timeline import metrics
from dplab.timeline.memory import Memory
from dplab.timeline.metadata import Parameter, RunMetadata
from dplab.timeline.metrics import Floats
from dplab.timeline.tables import COLLECTIVES, PURPOSES, Tables, is_kind
from dplab.timeline.timeline import Timeline
lazy from dplab.simulation.shapes.profiler import ShapeProfiler

_CLEAR_ERROR = 0.06  # of the step
_MAD_TO_SIGMA = 1.4826
_LEAST_SHARE = 0.2  # of a measured phase, that is the model's own and not the strategy's
_BY_SIZE = "The run does not show when each gradient is ready, so backward's time is shared out by the weights' sizes."
_COMPILED = "The run was compiled. Other buckets would cut its graph elsewhere, which is not predicted."


def basis_of(run: Timeline) -> Basis:
    facts, tables = run.facts, steady_steps(run)
    settings, ranks = facts.settings, len(np.unique(tables.steps["rank"]))
    times = {name: column.reshape(-1, ranks) for name, column in metrics.per_rank_step(tables, facts).items()}

    # [step, rank, phase]; the step waits for its slowest rank, whichever that is.
    phases = np.stack([times["data_ms"], times["forward_ms"], times["backward_ms"]], -1) / settings.accumulate
    slowest = np.arange(len(phases)), phases.sum(-1).argmax(1)
    data_ms, forward_ms, backward_ms = typical = np.median(phases[slowest], axis=0)
    step_ms, network = float(np.median(times["step_ms"].mean(1))), link_fit.network_of(facts, tables)
    gpu = gpu_called(facts.hardware.device_name) or SOME_DEVICE[facts.hardware.device]
    ready_ms, copy_ms_per_byte, tail_error_ms = _shares(facts) * backward_ms, gpu.copy_ms_per_byte, 0.0
    if is_ddp := settings.spec.bucket_order == "ddp":
        network, ready_ms, copy_ms_per_byte, tail_error_ms = _from_buckets(facts, tables, times, slowest, network)

    covered = metrics.union(metrics.intervals_of(tables, *metrics.COMPUTE, *COLLECTIVES)).total(len(tables.steps))
    last = tables.only(int(tables.steps["step"][-1])).spans
    of_weights = last["purpose"] == PURPOSES.index("weights")
    broadcasts = last[is_kind(last, "broadcast") & (last["rank"] == last["rank"][0]) & ~of_weights]
    optimizer_ms = float(np.median(times["optimizer_ms"].max(1)))
    one_at_a_time = facts.hardware.device == "cpu"
    temporaries = (facts.moments >= 2 and not facts.observed.fused) * (1 + one_at_a_time)  # Adam's square roots
    forward, backward = _passes(facts, ready_ms, forward_ms, max((own.activations for own in facts.memory), default=0))
    profile = Profile(
        device=facts.hardware.device,
        parameters=facts.parameters,
        frozen=_frozen(facts),
        forward=forward,
        backward=backward,
        update=Update(optimizer_ms, facts.moments, temporaries * (not one_at_a_time), temporaries * one_at_a_time),
        copy_ms_per_byte=copy_ms_per_byte,
        samples=int(np.median(tables.steps["samples"])) // settings.accumulate,
        tokens=int(np.median(tables.steps["tokens"])) // settings.accumulate,
        data_ms=float(data_ms),
        between_ms=float(np.median(times["step_ms"] - covered.reshape(-1, ranks))),
        lookups=facts.lookups,
        paid_copies=is_ddp * (1 + bool(settings.gradient_dtype)),
        buffer_bytes=broadcasts["nbytes"][: len(broadcasts) // settings.grad_syncs_per_step].tolist(),
    )
    profile = _without_strategy(profile, settings, network, backward=not is_ddp)
    peak_bytes = run.medians["peak_bytes"]
    if not facts.memory and facts.hardware.device == "cuda" and peak_bytes > 0:  # the rest must be activations
        rest = max(peak_bytes - sum(simulated(profile, settings, network).at_phase["backward"].values()), 0)
        forward, backward = _passes(facts, profile.ready_ms, profile.forward_ms, rest)
        profile = replace(profile, forward=forward, backward=backward)
    assumed = {_BY_SIZE: not facts.gradient_shares, _COMPILED: settings.compile or facts.observed.compiled}
    return Basis(
        facts=facts,
        profile=profile,
        network=network,
        step_ms=run.medians["step_ms"] if len(run.untraced_ms) else step_ms,
        peak_bytes=peak_bytes,
        tail_error_ms=tail_error_ms,
        leads_ms=np.maximum(typical - np.median(phases, axis=0), 0.0),
        jitter_ms=_jitter_ms(phases.sum(-1)),
        assumptions=tuple(text for text, applies in assumed.items() if applies),
        make_profiler=partial(_profiler, run.workload, gpu, facts.hardware.device) if run.workload else None,
    )


def _frozen(facts: RunMetadata) -> Sequence[Parameter]:
    """Format 1 has only their bytes."""
    unlisted = facts.frozen_bytes and not facts.frozen
    return [Parameter("frozen", (facts.frozen_bytes,), "uint8", facts.frozen_bytes)] if unlisted else facts.frozen


def scheduled_memory(facts: RunMetadata) -> Memory:
    """What the run's schedule has its fullest rank hold. The activations are the run's own."""
    forward, backward = _passes(facts, _shares(facts), 1.0, max(own.activations for own in facts.memory))
    about = {"forward": forward, "backward": backward, "copy_ms_per_byte": 0.0, "samples": 0}
    profile = Profile(
        device=facts.hardware.device,
        parameters=facts.parameters,
        frozen=_frozen(facts),
        update=Update(0.0, facts.moments),
        **about,  # type: ignore[arg-type]
    )
    return held_by(
        simulated(profile, facts.settings, Network(None, Contention(launch_ms=0), facts.hardware.world_size))
    )


def _profiler(*arguments: Any) -> Any:
    return ShapeProfiler(*arguments)  # naming it imports torch, which most predictions do without


def _from_buckets(
    facts: RunMetadata, tables: Tables, times: dict[str, Floats], slowest: Any, network: Network
) -> tuple[Network, Floats, float, float]:
    """The network as DDP's buckets show it, the gradients' times, a copy's ms for a byte, and the tail's error."""
    ranks, nbytes = times["step_ms"].shape[1], np.array(facts.bucket_bytes(), np.float64)
    measured_ms = np.median(_bucket_ready_ms(tables, ranks, len(nbytes))[slowest], axis=0)
    tail_ms, work_ms = _tail_ms(tables, ranks), link_fit.undisturbed(measured_ms, nbytes, network)
    # Where the run clearly contradicts its link's figures, the run is right.
    error_ms = link_fit.replay(work_ms, nbytes, network).tail_ms - tail_ms
    if error_ms > 0 and (late_ms := network.contention.slower_ms):  # a wait for a core, and the least certain of them
        network = network._replace(contention=replace(network.contention, slower_ms=max(late_ms - error_ms, 0.0)))
        work_ms = link_fit.undisturbed(measured_ms, nbytes, network)
        error_ms = link_fit.replay(work_ms, nbytes, network).tail_ms - tail_ms
    if not network.idle and abs(error_ms) > _CLEAR_ERROR * np.median(times["step_ms"].mean(1)):
        for _ in range(2):  # each depends a little on the other
            network = link_fit.refitted(network, work_ms, nbytes, tail_ms)
            work_ms = link_fit.undisturbed(measured_ms, nbytes, network)

    replayed = link_fit.replay(work_ms, nbytes, network)
    copy_out_ms = float(np.median(times["copy_out_ms"].mean(1))) / facts.settings.grad_syncs_per_step
    own_bytes = np.array([sum(facts.parameters[i].nbytes for i in bucket) for bucket in facts.buckets], np.float64)
    own_bytes[-1] = nbytes[-1] if facts.split_tables else own_bytes[-1]
    ms_per_byte = link_fit.bisect(
        lambda rate: replayed.copied_out_ms(own_bytes, rate) - replayed.end[-1] > copy_out_ms,
        0.0,
        copy_out_ms / max(own_bytes[-1], 1.0),
    )
    tail_error_ms = 0.0 if network.idle else tail_ms - replayed.tail_ms
    ready_ms = facts.gradient_times(work_ms)
    ready_ms[list(facts.split_tables)] = work_ms[-1]  # a profile is of the model as it is unsplit
    return network, ready_ms, ms_per_byte / (1 + bool(facts.settings.gradient_dtype)), tail_error_ms


def _shares(facts: RunMetadata) -> Floats:
    """For each parameter, how much of backward has passed when its gradient is ready."""
    if facts.gradient_shares:
        return np.array(facts.shares_if_unsplit())
    sizes = np.array([math.prod(own.shape) for own in facts.parameters], np.float64)
    blocks = np.array([own.block for own in facts.parameters])
    for block, elements in _elements(facts.frozen).items():  # backward passes through those too
        sizes[blocks == block] += elements / max(int((blocks == block).sum()), 1)
    # What comes before the first block is mostly a table to look up in. If it is tied, the head is its work.
    leading = np.arange(len(sizes)) < (blocks != ROOT).argmax()
    tied = sum(size for size, own, leads in zip(sizes, facts.parameters, leading, strict=True) if own.aliases and leads)
    done = tied + np.cumsum(np.where(leading, sizes / 100, sizes)[::-1])[::-1]
    return done / done[0]


def _elements(parameters: Iterable[Parameter]) -> Counter[int]:
    by_block = Counter[int]()
    for own in parameters:
        by_block[own.block] += math.prod(own.shape)
    return by_block


def _passes(facts: RunMetadata, ready_ms: Floats, forward_ms: float, activations: float) -> tuple[Pass, Pass]:
    """Forward mirrors backward, and activations go with time."""
    known = facts.settings.spec.bucket_order == "ddp"
    order = facts.ready_order() if known else np.lexsort((-np.arange(len(ready_ms)), ready_ms)).tolist()
    blocks = [facts.parameters[index].block for index in order]
    ms = np.diff(np.maximum.accumulate(ready_ms[order]), prepend=0.0)
    shares, nbytes = ms / max(ms.sum(), 1e-9), gradient_bytes(facts.parameters, order, facts.settings.param_dtype)
    backward = Pass(blocks, order, ms, -activations * shares, nbytes, nbytes)
    stretches = backward.stretches[::-1]
    # Frozen blocks before the first trained one have no backward.
    skipped = sorted({own.block for own in facts.frozen} - {ROOT, *blocks})
    own = np.array([shares[first:end].sum() for _, first, end in stretches])
    time = np.append(np.full(len(skipped), 1 / len(stretches)), own)
    kept, blocks = np.append(np.zeros(len(skipped)), activations * own), [*skipped, *(block for block, *_ in stretches)]
    return Pass(blocks, [-1] * len(blocks), forward_ms * time / max(time.sum(), 1e-9), kept, kept, kept * 0), backward


def _without_strategy(profile: Profile, settings: Settings, network: Network, *, backward: bool) -> Profile:
    """The one whose phases, under the run's own strategy, take as long as `profile`'s."""
    if settings.strategy == "ddp":
        return profile
    kinds = "forward", "backward", "optimizer"
    wanted = np.array(
        [settings.accumulate * profile.forward_ms, settings.accumulate * profile.backward_ms, profile.update.ms]
    )

    def busy_ms(factors: Floats) -> Floats:
        rank = simulated(profile.scaled(*factors), settings, network)
        return np.array([rank.busy_ms[kind] for kind in kinds])

    at_one, at_two = busy_ms(np.ones(3)), busy_ms(np.full(3, 2.0))
    factors = (1 + (wanted - at_one) / np.maximum(at_two - at_one, 1e-9)).clip(_LEAST_SHARE)
    return profile.scaled(factors[0], factors[1] if backward else 1.0, factors[2])


def _bucket_ready_ms(tables: Tables, ranks: int, buckets: int) -> Floats:
    """[step, rank, bucket]: when the bucket was full, since the step's last backward began."""
    spans = tables.spans
    backward = spans["start_ms"][is_kind(spans, "backward")].reshape(len(tables.steps), -1)[:, -1:]
    queued = spans[is_kind(spans, "queued")]
    queued = queued[np.lexsort((queued["order"], queued["rank"], queued["step"]))]
    ready: Floats = queued["start_ms"].reshape(len(tables.steps), -1)[:, -buckets:] - backward
    return ready.reshape(-1, ranks, buckets)


def _tail_ms(tables: Tables, ranks: int) -> float:
    """From the last gradient to the end of the last all-reduce, on the rank that waits least."""
    spans = tables.spans
    sent = spans["end_ms"][is_kind(spans, "all_reduce") & (spans["bucket"] >= 0)].reshape(len(tables.steps), -1)
    backward = spans["end_ms"][is_kind(spans, "backward")].reshape(len(tables.steps), -1)
    return float(np.median((sent.max(1) - backward.max(1)).reshape(-1, ranks).min(1)))


def _jitter_ms(totals: Floats) -> float:
    steps, ranks = totals.shape
    if steps < 3:
        return 0.0
    if ranks == 1:
        deviations = np.diff(totals, axis=0) / np.sqrt(2)  # differences ignore a slow drift
    else:
        # Neither what all ranks share in a step, nor a rank's lasting offset, is jitter.
        deviations = (totals - totals.mean(1, keepdims=True)) * np.sqrt(ranks / (ranks - 1))
        deviations -= np.median(deviations, axis=0)
    return float(np.median(np.abs(deviations)) * _MAD_TO_SIGMA)
