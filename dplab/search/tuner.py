"""Searching bucket sizes in the simulator, and confirming the few best by real runs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import TYPE_CHECKING

from dplab.config.settings import Settings
from dplab.errors import Abandoned
from dplab.search import bucket_search
from dplab.search.tuning import WORTH_MORE_ROUNDS, Arm, Tuning
from dplab.simulation.measured import why_no_profile
from dplab.simulation.simulator import Predictor
from dplab.timeline.metadata import Parameter
from dplab.timeline.significance import Gain, paired_gain
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, format_ms

if TYPE_CHECKING:
    from dplab.runtime.controller.supervisor import WorkerLease
    from dplab.runtime.protocol import PickledObject

ROUNDS = 6
_MORE_ROUNDS = 3  # times as many, if a gain shows and is not yet certain
_PROFILED_STEPS = 8
_TRACED_IN_VISIT = 2
_VISIT_MS = 500.0
_EQUAL = 0.01  # a smaller gain is a tie, however certain
_WORTH_A_PLAN = 0.002

Progress = Callable[[int, int], None]  # runs done, runs in all


def why_not(settings: Settings, world_size: int, parameters: Iterable[Parameter] = ()) -> str:
    """The reason that these cannot be tuned, if any."""
    if settings.strategy != "ddp":
        return f"tune finds arguments for DistributedDataParallel; use 'ddp', not strategy={settings.strategy!r}."
    if world_size == 1:
        return "One rank does not communicate; tune on a Lab of two or more, or use dplab.predict."
    return why_no_profile(settings, parameters)


def tune(
    lease: WorkerLease,
    workload: PickledObject | str,
    base: Settings,
    progress: Progress,
    rounds: int = ROUNDS,
    candidates: Sequence[Settings] | None = None,
) -> Tuning:
    default = base.changed(bucket_cap_mb=None)
    if reason := why_not(base, lease.supervisor.hardware.world_size):
        raise ValueError(reason)
    if not lease.supervisor.calibration and not base.link:
        lease.calibrate()
    lease.build(workload, default)
    predictor = Predictor(profiled := _measure(lease, default.changed(steps=_PROFILED_STEPS)))
    if candidates is None:
        candidates = _shortlist(predictor, default, lease.supervisor.pool.takes_cap_lists)
    contenders = [default, *candidates]

    steps = min(max(round(_VISIT_MS / profiled.medians["step_ms"]), 3), 50)
    # Tracing costs more with more buckets, so the verdict goes by untraced steps wherever there can be any.
    traced, untraced = (steps, 0) if base.needs_tracing or base.trace_every else (_TRACED_IN_VISIT, steps)
    runs: list[list[Timeline]] = [[] for _ in contenders]
    shuffler = random.Random(base.seed)
    for planned in (rounds, _MORE_ROUNDS * rounds):
        while len(runs[0]) < planned:
            for index in shuffler.sample(range(len(contenders)), len(contenders)):
                runs[index].append(
                    _measure(lease, contenders[index].changed(steps=traced, warmup=base.settling_steps), untraced)
                )
                progress(sum(map(len, runs)), planned * len(contenders))
        times = [[run.medians["step_ms"] for run in own] for own in runs]
        # Two looks at the data are two chances of a false gain, so each counts as a comparison.
        gains = [Gain(0, 0, 0), *(paired_gain(times[0], own, 2 * len(candidates)) for own in times[1:])]
        winners = [index for index, gain in enumerate(gains) if gain.low > 0 and gain.share > _EQUAL]
        if winners or max(gain.share for gain in gains) < WORTH_MORE_ROUNDS:
            break

    # The first profile may have met a disturbance; the default's middle round has not.
    typical = [sorted(own, key=lambda run: run.medians["step_ms"])[(len(own) - 1) // 2] for own in runs]
    predictor = Predictor(typical[0])
    arms = tuple(
        Arm(settings, len(run.facts.buckets), predictor.step_ms(settings), median(ms), gain)
        for settings, run, ms, gain in zip(contenders, typical, times, gains, strict=True)
    )
    best = max(winners, key=lambda index: gains[index].share, default=0)
    good_caps = _good_caps(_by_cap(predictor, default))
    return Tuning(arms, arms[best], predictor.floor_ms(), good_caps, _advice(predictor, default), typical[best])


def _by_cap(predictor: Predictor, default: Settings) -> dict[float, float]:
    return {
        cap: predictor.step_ms(default.changed(bucket_cap_mb=cap)) for cap in bucket_search.uniform_caps(predictor, 64)
    }


def _measure(lease: WorkerLease, settings: Settings, untraced_steps: int | None = None) -> Timeline:
    collector = lease.collector(settings)
    lease.train(collector, untraced_steps=untraced_steps)
    run = collector.timeline()
    if not run or len(run.step_numbers) < settings.steps or 0 < len(run.untraced_ms) < (untraced_steps or 0):
        raise Abandoned
    return run


def _shortlist(predictor: Predictor, default: Settings, lists: bool) -> list[Settings]:
    """The best uniform cap, and the best plan or else the best cap of another size."""
    by_cap = _by_cap(predictor, default)
    ranked = sorted(by_cap, key=lambda cap: by_cap[cap])
    uniform = default.changed(bucket_cap_mb=ranked[0])
    plans = (
        [default.changed(bucket_cap_mb_list=caps) for caps in bucket_search.plans(predictor, default)]
        if lists and not default.compile
        else []
    )
    by_plan = {plan: predictor.step_ms(plan) for plan in plans}
    good_enough = min(by_plan.values(), default=0.0) * (1 + _WORTH_A_PLAN)
    fewest_buckets = [plan for plan, ms in by_plan.items() if ms <= good_enough][:1]
    distant = [default.changed(bucket_cap_mb=cap) for cap in ranked if not 0.5 < cap / ranked[0] < 2]
    chosen = {bucket_search.layout_of(predictor, default): default}
    for settings in [uniform, *fewest_buckets, *distant]:
        if len(chosen) < 3:
            chosen.setdefault(bucket_search.layout_of(predictor, settings), settings)
    return list(chosen.values())[1:]


def _good_caps(by_cap: dict[float, float]) -> tuple[float, float]:
    caps, times = list(by_cap), list(by_cap.values())
    low = high = times.index(min(times))
    while low > 0 and times[low - 1] <= min(times) * (1 + _EQUAL):
        low -= 1
    while high + 1 < len(caps) and times[high + 1] <= min(times) * (1 + _EQUAL):
        high += 1
    return caps[low], caps[high]


def _advice(predictor: Predictor, default: Settings) -> str:
    if not (tail := bucket_search.unavoidable_tail(predictor)):
        return ""
    facts, (tensor, exposed_ms) = predictor.facts, tail
    lost_ms = predictor.step_ms(default) - predictor.floor_ms()
    if exposed_ms < lost_ms / 3 or exposed_ms < 2 * _EQUAL * predictor.step_ms(default):
        return ""
    text = (
        f"No cap will help with {tensor.title}: its gradient ({format_bytes(facts.sent_bytes(tensor))}) comes last "
        f"and cannot be split, so about {format_ms(exposed_ms)} a step stay exposed. What would: "
    )
    saved_ms = predictor.step_ms(default) - predictor.step_ms(default.changed(gradient_dtype="bf16"))
    if saved_ms > _EQUAL * predictor.step_ms(default):
        text += (
            f"sending gradients in half precision (gradient_dtype='bf16': predicted to save {format_ms(saved_ms)}), "
        )
    return text + "fewer all-reduces for each sample (accumulate=), freezing it, or a faster link."
