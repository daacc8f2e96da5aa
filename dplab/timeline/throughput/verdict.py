"""The one answer that the command line, a Comparison and its page give."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dplab.timeline.significance import CONFIDENCE, FEWEST_ROUNDS
from dplab.timeline.throughput import models
from dplab.timeline.throughput.change import Change, Estimate, estimate_change
from dplab.timeline.throughput.pace import STEPS, Pace, common_unit
from dplab.timeline.timeline import WARM_UP_STEPS, Timeline
from dplab.units import format_ms, format_number, plural

SLOWER, FASTER, WITHIN_THRESHOLD, INCONCLUSIVE = "slower", "faster", "within threshold", "inconclusive"
NO_VERDICT = "no verdict"  # of what is not a pair of measurements of one model
DEFAULT_THRESHOLD = 5.0
_MORE_TRACED = 0.25  # of a run's steps
_SHORT_STEP_MS = 100
_RUN_TO_RUN = "A machine that was busier during one of them would look the same; if in doubt, measure both again."


class Side(NamedTuple):
    name: str
    run: Timeline
    pace: Pace


class Verdict(NamedTuple):
    outcome: str
    unit: str
    time: Change  # for the same work
    sentence: str
    notes: tuple[str, ...] = ()

    @property
    def throughput(self) -> Change:
        return self.time.inverse

    def __str__(self) -> str:
        return " ".join([self.sentence, *self.notes])


def judge(before: Side, after: Side, threshold: float, *, allow_different_models: bool = False) -> Verdict:
    """`threshold` is the extra time for the same work that is tolerated, in percent."""
    unit, differs = common_unit(before.pace, after.pace), models.difference(before.run.facts, after.run.facts)
    if differs and not allow_different_models:
        sentence = f"No verdict: {before.name} and {after.name} are of different models ({differs})."
        return Verdict(NO_VERDICT, unit, Change(), sentence)
    if unit == STEPS and len({(own.run.world_size, own.run.settings.accumulate) for own in (before, after)}) > 1:
        sentence = (
            f"Inconclusive: {before.name} and {after.name} differ in ranks or accumulation, so their steps are not "
            "the same work, and the samples are not known of both. Compare recordings that count them."
        )
        return Verdict(INCONCLUSIVE, unit, Change(), sentence)
    estimate = estimate_change(before.pace, after.pace, unit)
    time = estimate.time
    if obstacle := _obstacle(before, after):
        time, (outcome, reason) = Change(time.share), obstacle
    else:
        outcome, reason = _decide(time, threshold)
    sentence = (
        f"{outcome.capitalize()}: {after.name} gets through {_rate_in_words(time.inverse, unit)} "
        f"than {before.name}{_interval(time.inverse)}. "
    )
    if not obstacle:
        sentence += f"The same work takes {_in_words(time, 'less', 'time')}{_interval(time)}. "
    sentence += reason
    model = f"The models differ ({differs})." if differs else models.doubt(before.run.facts, after.run.facts)
    return Verdict(outcome, unit, time, sentence, tuple(filter(None, [model, *_notes(before, after, unit, estimate)])))


def _in_words(change: Change, less: str, noun: str) -> str:
    return f"{abs(change.share):.1%} {less if change.share < 0 else 'more'} {noun}"


def _rate_in_words(change: Change, unit: str) -> str:
    return _in_words(change, "fewer", f"{unit} a second")


def _interval(change: Change) -> str:
    return "" if math.isnan(change.low) else f" ({CONFIDENCE:.0%} interval: {change.low:+z.1%} to {change.high:+z.1%})"


def _obstacle(*sides: Side) -> tuple[str, str] | None:
    if any(own.run.facts.origin == "predicted" for own in sides):
        return NO_VERDICT, "A prediction has no noise to judge that by."
    for name, _, pace in sides:
        if (count := len(pace.numbers) * pace.is_warm) < FEWEST_ROUNDS:
            warm_up = f" after the {WARM_UP_STEPS} of warm-up" * bool(pace.warm_up_steps or not pace.is_warm)
            return INCONCLUSIVE, f"{name} has {plural(count, 'step')}{warm_up}; it takes {FEWEST_ROUNDS} to show noise."
    return None


def _decide(time: Change, threshold: float) -> tuple[str, str]:
    tolerated = threshold / 100
    if time.share > tolerated and time.low > 0:
        return (
            SLOWER,
            f"That is beyond both the noise within these runs and the {threshold:g}% that is tolerated. {_RUN_TO_RUN}",
        )
    if time.inverse.share > tolerated and time.high < 0:
        return FASTER, f"The gain is beyond the noise within these runs. {_RUN_TO_RUN}"
    if time.high <= tolerated:
        return WITHIN_THRESHOLD, f"A slowdown of over {threshold:g}% is ruled out."
    return INCONCLUSIVE, f"A slowdown of over {threshold:g}% is neither shown nor ruled out; record more steps."


def _notes(before: Side, after: Side, unit: str, estimate: Estimate) -> Iterator[str]:
    sides = before, after

    def each(values: list[str]) -> str:
        return ", ".join(f"{own.name}: {value}" for own, value in zip(sides, values, strict=True))

    if unit == STEPS:
        yield "The samples are not known of both runs, so a change of batch size would not be seen."
    else:
        batches = [float(own.pace.work[unit].mean()) for own in sides]
        if not math.isclose(*batches, rel_tol=0.02):
            yield f"The {unit} in a step differ ({each(list(map(format_number, batches)))})."
    if len(set(machines := [own.run.facts.hardware.describe() for own in sides])) > 1:
        yield f"The hardware differs ({each(machines)})."
    if estimate.evened:
        clock = Change(after.pace.per_s(unit) / before.pace.per_s(unit) - 1)
        yield (
            f"The runs end at different points between their {' and '.join(f'{kind}s' for kind in estimate.evened)}, "
            f"so these are charged by how often they come. By the clock alone, {after.name} gets through "
            f"{_rate_in_words(clock, unit)}."
        )
    for kind in estimate.doubtful:
        yield f"The runs hold too few {kind}s to show how often they come, which widens the interval."
    if estimate.uneven is not None:
        yield f"The pace of {sides[estimate.uneven].name} is far less even, which counts as its own and not as noise."
    if any(finals := [own.pace.final_pause_ms for own in sides]):
        lengths = [format_ms(own) if own else "none seen" for own in finals]
        yield f"A checkpoint or evaluation at the very end is left out ({each(lengths)})."
    if all(own.run.facts.origin == "measured" and own.pace.step_ms.mean() < _SHORT_STEP_MS for own in sides):
        traced = [0.0 if own.run.facts.untraced_step_ms else own.run.traced.mean() for own in sides]
        if abs(traced[0] - traced[1]) > _MORE_TRACED:
            yield f"Tracing lengthens short steps, and the share traced differs ({each([f'{s:.0%}' for s in traced])})."
    for own in sides:
        if error := own.run.facts.observed.error:
            yield f"{own.name} ended with an error: {error}"
