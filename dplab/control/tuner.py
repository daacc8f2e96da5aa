"""Searching bucket sizes in the simulator, and confirming the few best by real runs."""

import random
from collections.abc import Callable, Sequence
from statistics import median

from dplab.control.crew import Turn
from dplab.control.pool import Abandoned
from dplab.control.tuning import Arm, Tuning
from dplab.core.messages import Parcel
from dplab.core.settings import Settings
from dplab.core.significance import Gain, paired_gain
from dplab.core.timeline import Timeline
from dplab.core.units import format_bytes, format_ms
from dplab.simulate import planner
from dplab.simulate.simulator import Predictor

ROUNDS = 6
_PROFILED_STEPS = 8
_VISIT_MS = 500.0
_EQUAL = 0.01  # a smaller gain is a tie, however certain
_WORTH_A_PLAN = 0.002

Progress = Callable[[int, int], None]  # runs done, runs in all


def tune(
    turn: Turn,
    workload: Parcel | str,
    base: Settings,
    progress: Progress,
    rounds: int = ROUNDS,
    candidates: Sequence[Settings] | None = None,
) -> Tuning:
    default = base.changed(bucket_cap_mb=None)
    if base.strategy != "ddp":
        raise ValueError(f"tune finds arguments for DistributedDataParallel; leave strategy={base.strategy!r} out.")
    if turn.crew.hardware.world_size == 1:
        raise ValueError("One rank does not communicate; tune on a Lab of two or more, or use dplab.predict.")
    if not turn.crew.calibration and not base.link:
        turn.calibrate()
    turn.build(workload, default)
    predictor = Predictor(_measure(turn, default.changed(steps=_PROFILED_STEPS)))
    caps = planner.uniform_caps(predictor.run.facts.parameters, 64)
    by_cap = {cap: predictor.step_ms(default.changed(bucket_cap_mb=cap)) for cap in caps}
    if candidates is None:
        candidates = _shortlist(predictor, default, by_cap, turn.crew.pool.takes_cap_lists)
    contenders = [default, *candidates]

    steps = min(max(round(_VISIT_MS / predictor.run.medians["step_ms"]), 3), 50)
    runs: list[list[Timeline]] = [[] for _ in contenders]
    shuffler = random.Random(base.seed)
    for _ in range(rounds):
        for index in shuffler.sample(range(len(contenders)), len(contenders)):
            runs[index].append(_measure(turn, contenders[index].changed(steps=steps, warmup=base.settling_steps)))
            progress(sum(map(len, runs)), rounds * len(contenders))

    times = [[run.medians["step_ms"] for run in own] for own in runs]
    arms = tuple(
        Arm(
            settings,
            len(own[0].facts.buckets),
            predictor.step_ms(settings),
            median(ms),
            Gain(0, 0, 0) if own is runs[0] else paired_gain(times[0], ms, len(candidates)),
        )
        for settings, own, ms in zip(contenders, runs, times, strict=True)
    )
    winners = [index for index, arm in enumerate(arms) if arm.gain.low > 0 and arm.gain.share > _EQUAL]
    best = max(winners, key=lambda index: arms[index].gain.share, default=0)
    return Tuning(
        arms, arms[best], predictor.floor_ms(), _good_caps(by_cap), _advice(predictor, default), runs[best][-1]
    )


def _measure(turn: Turn, settings: Settings) -> Timeline:
    collector = turn.collector(settings)
    turn.train(collector)
    if len(collector.steps) < settings.steps:
        raise Abandoned
    run = collector.timeline()
    assert run
    return run


def _shortlist(predictor: Predictor, default: Settings, by_cap: dict[float, float], lists: bool) -> list[Settings]:
    """The best uniform cap, and the best plan or else the best cap of another size."""
    ranked = sorted(by_cap, key=lambda cap: by_cap[cap])
    uniform = default.changed(bucket_cap_mb=ranked[0])
    plans = [default.changed(bucket_cap_mb_list=caps) for caps in planner.plans(predictor, default)] if lists else []
    by_plan = {plan: predictor.step_ms(plan) for plan in plans}
    good_enough = min(by_plan.values(), default=0.0) * (1 + _WORTH_A_PLAN)
    fewest_buckets = [plan for plan, ms in by_plan.items() if ms <= good_enough][:1]
    distant = [default.changed(bucket_cap_mb=cap) for cap in ranked if not 0.5 < cap / ranked[0] < 2]
    chosen = {planner.layout_of(predictor, default): default}
    for settings in [uniform, *fewest_buckets, *distant]:
        if len(chosen) < 3:
            chosen.setdefault(planner.layout_of(predictor, settings), settings)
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
    if not (tail := planner.unavoidable_tail(predictor)):
        return ""
    facts, (tensor, exposed_ms) = predictor.run.facts, tail
    lost_ms = predictor.step_ms(default) - predictor.floor_ms()
    if exposed_ms < lost_ms / 3 or exposed_ms < 2 * _EQUAL * predictor.step_ms(default):
        return ""
    text = (
        f"No cap will help with {tensor.title}: its gradient ({format_bytes(facts.sent_bytes(tensor))}) comes last "
        f"and cannot be split, so about {format_ms(exposed_ms)} a step stay exposed. What would: "
    )
    if not default.gradient_dtype:
        text += f"sending it in half precision (gradient_dtype='bf16': about {format_ms(exposed_ms / 2)}), "
    return text + "fewer all-reduces for each sample (accumulate=), freezing it, or a faster link."
