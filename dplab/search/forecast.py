"""The tuner's predictions, from the runs that it has made so far."""

import math
from collections.abc import Hashable
from contextlib import suppress

from dplab.config.settings import Settings
from dplab.search import bucket_search
from dplab.simulation.simulator import Predictor
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, format_ms

EQUAL = 0.01  # a smaller gain is a tie, however certain


def _compute(settings: Settings) -> Hashable:
    """What only a run can show the effect of."""
    return settings.compute, settings.compile, settings.fused_optimizer, settings.powersgd_rank


class Forecast:
    def __init__(self, profiled: Timeline) -> None:
        self.first = Predictor(profiled)
        self._predictors = {_compute(profiled.settings): self.first}

    def replace_first(self, run: Timeline) -> None:
        self.first = self._predictors[_compute(run.settings)] = Predictor(run)

    def learn(self, run: Timeline) -> None:
        with suppress(ValueError):  # such as under PowerSGD
            self._predictors.setdefault(_compute(run.settings), Predictor(run))

    def _predictor(self, settings: Settings) -> Predictor | None:
        predictor = self._predictors.get(_compute(settings))
        return None if predictor and settings.split_embeddings and not predictor.profile.lookups else predictor

    def step_ms(self, settings: Settings) -> float:
        """NaN if it cannot be predicted."""
        return predictor.step_ms(settings) if (predictor := self._predictor(settings)) else math.nan

    def with_best_cap(self, settings: Settings) -> Settings:
        predictor = self._predictor(settings)
        return (
            bucket_search.with_best_cap(predictor, settings) if predictor and settings.can_change_buckets else settings
        )

    def with_best_buckets(self, settings: Settings) -> Settings:
        """A size for each bucket only where that clearly beats one cap, which every framework takes."""
        uniform, predictor = self.with_best_cap(settings), self._predictor(settings)
        if not (predictor and settings.can_change_buckets) or settings.compile:
            return uniform
        plans = [settings.changed(bucket_cap_mb_list=caps) for caps in bucket_search.plans(predictor, settings)]
        times = {own: predictor.step_ms(own) for own in (uniform, *plans)}
        return next(own for own, ms in times.items() if ms <= min(times.values()) * (1 + EQUAL / 2))

    def good_caps_mb(self, settings: Settings) -> tuple[float, float]:
        by_cap = bucket_search.step_ms_by_cap(self.first, settings)
        caps, times = list(by_cap), list(by_cap.values())
        low = high = times.index(min(times))
        while low > 0 and times[low - 1] <= min(times) * (1 + EQUAL):
            low -= 1
        while high + 1 < len(caps) and times[high + 1] <= min(times) * (1 + EQUAL):
            high += 1
        return caps[low], caps[high]

    def advice(self, default: Settings) -> str:
        """On the tensor that is the tail, if one is."""
        predictor, step_ms = self.first, self.first.step_ms(default)
        if not (tail := bucket_search.unavoidable_tail(predictor)):
            return ""
        tensor, exposed_ms = tail
        if exposed_ms < (step_ms - predictor.floor_ms()) / 3 or exposed_ms < 2 * EQUAL * step_ms:
            return ""
        best_ms, ways = self.step_ms(self.with_best_cap(default)), []
        for name, value in (("split_embeddings", True), ("gradient_dtype", "bf16")):
            saved_ms = best_ms - self.step_ms(self.with_best_cap(default.changed(**{name: value})))
            if saved_ms > EQUAL * step_ms:
                ways.append(f"{name}={value!r} (predicted to save {format_ms(saved_ms)})")
        ways += ["fewer all-reduces for each sample (accumulate=)", "freezing it", "or a faster link"]
        return (
            f"No cap will help with {tensor.title}: its gradient ({format_bytes(predictor.facts.sent_bytes(tensor))}) "
            f"comes last, so about {format_ms(exposed_ms)} a step stay exposed. What would: {', '.join(ways)}."
        )
