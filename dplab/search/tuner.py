"""Tuning a step. The simulator prunes, short duels choose one change at a time, and fresh rounds confirm the result."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, geometric_mean, median
from typing import TYPE_CHECKING, NamedTuple

from dplab.config.settings import Settings
from dplab.config.strategies import DDP_OPTIONS
from dplab.errors import Abandoned
from dplab.search import options
from dplab.search.forecast import EQUAL, Forecast
from dplab.search.options import Job, Option
from dplab.search.trials import Failed, Trials
from dplab.search.tuning import WORTH_MORE_ROUNDS, Arm, Offer, Tuning
from dplab.simulation.steady import why_no_profile
from dplab.timeline.metadata import Parameter
from dplab.timeline.significance import FEWEST_ROUNDS, Gain, paired_gain
from dplab.timeline.timeline import Timeline

if TYPE_CHECKING:
    from dplab.runtime.controller.supervisor import WorkerLease
    from dplab.runtime.protocol import PickledObject

ROUNDS = 6
_MORE_ROUNDS = 3  # times as many, if a gain shows and is not yet certain
_PROFILED_STEPS = 8
_DUELS = 3
_CLEAR = 0.12  # a gain or loss that needs no second duel
_WORTH_CONSENT = 0.02
_SEARCH_SHARE = 0.4  # of the budget; the rest is for confirming
_CALIBRATES_FROM_S = 60.0

Progress = Callable[[str, int], None]  # what it is doing, and the runs done


class Task(NamedTuple):
    base: Settings
    given: frozenset[str] = frozenset()  # the settings that the user has named
    allowed: frozenset[str] = frozenset()
    rounds: int = ROUNDS
    budget_s: float | None = None
    candidates: Sequence[Settings] | None = None  # in place of the search


def why_not(settings: Settings, world_size: int, parameters: Iterable[Parameter] = ()) -> str:
    """The reason that these cannot be tuned, if any."""
    if settings.strategy != "ddp":
        return f"tune starts from DistributedDataParallel; use 'ddp', not strategy={settings.strategy!r}."
    if world_size == 1:
        return "One rank does not communicate; tune on a Lab of two or more, or use dplab.predict."
    return why_no_profile(settings, parameters)


def tune(lease: WorkerLease, workload: PickledObject | str, task: Task, progress: Progress) -> Tuning:
    if reason := why_not(task.base, lease.supervisor.hardware.world_size):
        raise ValueError(reason)
    tuner = _Tuner(lease, workload, task, progress)
    try:
        with tuner.trials.bounded():
            tuner.run()
    except KeyboardInterrupt:
        if not tuner.has_profile:
            raise
        lease.wind_down()
        return tuner.answer("It was interrupted")
    except Abandoned:
        if tuner.trials.budget_used < 1:
            raise
        if not tuner.has_profile:
            raise ValueError(f"budget_s={task.budget_s:g} ran out before the first steps; allow more time.") from None
        return tuner.answer("Its budget ran out")
    return tuner.answer("Its budget cut the search short" * tuner.was_cut_short)


class _Tuner:
    forecast: Forecast
    job: Job
    _profiled: Timeline

    def __init__(self, lease: WorkerLease, workload: PickledObject | str, task: Task, progress: Progress) -> None:
        self.task, self.default = task, task.base.changed(bucket_cap_mb=None)
        self.trials = Trials(lease, workload, self.default, task.budget_s, self._count_run)
        self._held = options.held_names(task.given, task.allowed)
        self._progress, self._doing, self._runs = progress, "profiling", 0
        self.has_profile = self.was_cut_short = False
        self._leader = self._exact = self.default  # the best so far, and the best that needs no consent
        self._finalists: list[Settings] = []
        self._screened: defaultdict[Settings, list[Timeline]] = defaultdict(list)
        self._rounds: list[dict[int, Timeline]] = []  # by arm
        self._differences = {self.default: 0.0}  # of the weights
        self._rejected: dict[Settings, str] = {}
        self._offers: dict[str, Offer] = {}

    def _count_run(self) -> None:
        self._runs += 1
        self._progress(self._doing, self._runs)

    def run(self) -> None:
        self._profile()
        if self.task.candidates is not None:
            self._finalists = list(self.task.candidates)
            return self._confirm()
        self._search()
        self._confirm()
        # Compiling takes minutes, so it is not tried unasked.
        for option in options.BY_CONSENT:
            if option.name not in self.task.allowed and option.name != "compile":
                self._try(option, self._exact, adopt=False)
        return None

    def _profile(self) -> None:
        trials, lease = self.trials, self.trials.lease
        if (
            not (lease.supervisor.calibration or self.default.link)
            and (self.task.budget_s or math.inf) >= _CALIBRATES_FROM_S
        ):
            lease.calibrate()
        trials.build(self.default)
        before = lease.inspect()
        run = trials.run(self.default.changed(steps=_PROFILED_STEPS), 0)
        buffers = {own.buffers for own in (*before, *lease.inspect())}
        self.forecast = Forecast(run)
        trials.step_ms, trials.batch_size = run.medians["step_ms"], self.forecast.first.profile.samples
        constant, share = len(buffers) == 1 and None not in buffers, run.medians["optimizer_ms"] / trials.step_ms
        self.job = Job(run.facts, before[0], constant, trials.batch_size, share)
        self._profiled = run
        self.has_profile = True

    # The search

    def _search(self) -> None:
        free = {
            name: own for name, own in options.ddp_arguments(self.default, self.job).items() if name not in self._held
        }
        start = self.forecast.with_best_buckets(self.default.changed(**free))
        self._doing = "buckets"
        # These can hardly lose, so the rounds alone judge them.
        if start != self.default and self._is_viable(start):
            self._leader = self._exact = start
        for stage in (options.DDP_ONLY, options.EXACT):
            for option in stage:
                self._exact = self._leader = self._try(option, self._leader)
            self._finalists.append(self._leader)
        for option in options.BY_CONSENT:
            if option.name in self.task.allowed:
                self._leader = self._try(option, self._leader)

    def _is_viable(self, settings: Settings) -> bool:
        try:
            check = self.trials.check_weights(settings)
        except Failed as failure:
            self._rejected[settings] = str(failure)
            return False
        if check.differ:
            self._rejected[settings] = "Its weights are not the default's."
        else:
            self._differences[settings] = check.largest
        return not check.differ

    def _try(self, option: Option, leader: Settings, *, adopt: bool = True) -> Settings:
        """The better of `leader` and that change to it."""
        self._doing, least = option.name, _WORTH_CONSENT if option.changes else 0.0
        variants = list(options.applied(leader, option.variants(leader, self.job), self._held))
        if variants and option.simulated and (predicted := self._predicted(leader, variants)):
            variants, gain = [predicted[0]], predicted[1]
            self._offer(option, variants[0], gain, "predicted")
            if gain < max(least, EQUAL) or not adopt:
                return leader
            # The rounds judge a few percent far better than a duel does, and an exact change risks nothing.
            if not option.changes:
                return variants[0] if self._is_viable(variants[0]) else leader
            if self._is_late and gain > _CLEAR:
                return variants[0]
            least -= gain  # a duel is noisy, so the prediction counts for as much
        for variant in variants:
            if adopt and self._is_late:
                self.was_cut_short = True
                break
            try:
                gain = self._duel(leader, variant)
            except Failed as failure:
                self._rejected[variant] = str(failure)
                self._offer(option, variant, math.nan, "failed")
                continue
            wins = adopt and gain > least and (option.changes or self._is_viable(variant))
            if wins or variant is variants[0]:
                self._offer(option, variant, gain, "measured")
            if not wins:
                break
            self.forecast.learn(self._screened[leader := variant][-1])
            if not option.simulated:  # else the others are further steps that the simulator could not rank
                break
        return leader

    @property
    def _is_late(self) -> bool:
        return self.trials.budget_used > _SEARCH_SHARE

    def _predicted(self, leader: Settings, variants: list[Settings]) -> tuple[Settings, float] | None:
        """The first that is about as good as the best, and its gain."""
        costs = {
            own: self.forecast.step_ms(own) / self.trials.work(own)
            for own in map(self.forecast.with_best_buckets, variants)
        }
        if math.isnan(sum(costs.values())):
            return None
        if math.isnan(leading := self.forecast.step_ms(leader) / self.trials.work(leader)):
            leading = median(map(self._cost, self._screened[leader] or [self._profiled]))
        chosen = next(own for own, ms in costs.items() if ms <= min(costs.values()) * (1 + _WORTH_CONSENT))
        return chosen, 1 - costs[chosen] / leading

    def _offer(self, option: Option, settings: Settings, gain: float, how: str) -> None:
        if option.changes:
            self._offers[option.name] = Offer(option.name, getattr(settings, option.name), gain, how, option.changes)

    def _duel(self, leader: Settings, challenger: Settings) -> float:
        """The challenger's gain. The order turns round, so that a drift of the machine favours neither."""
        logs: list[float] = []
        while len(logs) < _DUELS and not (logs and abs(fmean(logs)) > _CLEAR / math.sqrt(len(logs))):
            for own in (challenger, leader)[:: -1 if len(logs) % 2 else 1]:
                self._screened[own].append(self.trials.visit(own))
            logs.append(math.log(self._cost(self._screened[challenger][-1]) / self._cost(self._screened[leader][-1])))
        return 1 - math.exp(fmean(logs))

    def _cost(self, run: Timeline) -> float:
        """The ms for as many samples as the default's step has."""
        return run.medians["step_ms"] / self.trials.work(run.settings)

    # The verdict. The search has chosen by its own measurements, so they cannot also be the evidence.

    @property
    def _arms(self) -> list[Settings]:
        if self.task.candidates is not None:
            return [self.default, *self._finalists]
        others = [] if self.was_cut_short else self._finalists
        return list(dict.fromkeys([self.default, *others, self._exact, self._leader]))

    def _confirm(self) -> None:
        self._doing, shuffler = "confirming", random.Random(self.default.seed)
        for planned in (self.task.rounds, _MORE_ROUNDS * self.task.rounds):
            while len(self._rounds) < planned:
                arms, visits = self._arms, {}
                for index in shuffler.sample(range(len(arms)), len(arms)):
                    if arms[index] not in self._rejected:
                        try:
                            visits[index] = self.trials.visit(arms[index])
                        except Failed as failure:
                            self._rejected[arms[index]] = str(failure)
                self._rounds.append(visits)
            largest = max(self._gain(index) for index in self._standing())
            if _wins(largest) or largest.share < WORTH_MORE_ROUNDS:
                break

    def _standing(self) -> list[int]:
        return [
            index
            for index, own in enumerate(self._arms)
            if not index or (own not in self._rejected and self._runs_of(index))
        ]

    @property
    def _is_confirmed(self) -> bool:
        return len(self._rounds) >= FEWEST_ROUNDS - 1

    def _runs_of(self, index: int) -> list[Timeline]:
        confirming = [visits[index] for visits in self._rounds if index in visits]
        runs = confirming if self._is_confirmed else [*self._screened[self._arms[index]], *confirming]
        return runs or [self._profiled] * (not index)  # a last resort, since tracing has slowed it

    def _gain(self, index: int, over: int = 0) -> Gain:
        baseline, own = ([self._cost(run) for run in self._runs_of(each)] for each in (over, index))
        if index == over:
            return Gain(0, 0, 0)
        if not self._is_confirmed:
            return Gain(1 - median(own) / median(baseline), math.nan, math.nan)
        # Two looks at the data are two chances of a false gain, so each counts as a comparison.
        gain = paired_gain(baseline, own, 2 * (len(self._arms) - 1))
        # Rounds that were cut short have so wide an interval that it would hide even a clear gain.
        is_open = len(self._rounds) < self.task.rounds and gain.low < 0 < gain.high
        return Gain(gain.share, math.nan, math.nan) if is_open else gain

    def _best(self, among: Iterable[int]) -> int:
        """Of those that beat the default. Each of the search's arms adds to the one before, and takes its place."""
        winners, best = [index for index in among if _wins(self._gain(index))], 0
        if self.task.candidates is not None:
            return max(winners, key=self._gain, default=0)
        for index in winners:
            gain, is_exact = self._gain(index, best), self._arms[index] in self._differences
            # Unless it has lost to that. But a change to the result must earn its place.
            if not best or (not gain.high < 0 if is_exact else gain.share > _WORTH_CONSENT):
                best = index
        return best

    def answer(self, cut_short: str) -> Tuning:
        default, forecast, arms, typical = self.default, self.forecast, {}, {}
        for index in (standing := self._standing()):
            runs, settings = sorted(self._runs_of(index), key=self._cost), self._arms[index]
            typical[index] = runs[(len(runs) - 1) // 2]
            if not index and self._is_confirmed:  # the first profile may have met a disturbance, and this has not
                forecast.replace_first(typical[index])
            average = geometric_mean if self._is_confirmed else median  # as in the gain, so that the two agree
            measured_ms, buckets = average([run.medians["step_ms"] for run in runs]), len(typical[index].facts.buckets)
            about = self._gain(index), self.trials.work(settings), self._differences.get(settings)
            arms[index] = Arm(settings, buckets, forecast.step_ms(settings), measured_ms, *about)
        best = self._best(standing)
        own_arguments = {name: getattr(default, name) for name in DDP_OPTIONS}
        ddp_only = self._best(index for index in standing if self._arms[index].changed(**own_arguments) == default)
        unmeasured = {
            own.name: Offer(own.name, None, math.nan, "not tried", own.changes)
            for own in options.BY_CONSENT
            if self.task.candidates is None
            and any(options.applied(default, own.variants(default, self.job), self._held))
        }
        return Tuning(
            arms=tuple(arms.values()),
            best=arms[best],
            ddp_only=arms[ddp_only],
            floor_ms=forecast.first.floor_ms(),
            good_caps_mb=forecast.good_caps_mb(default),
            advice="" if arms[best].settings.split_embeddings else forecast.advice(default),
            timeline=typical[best],
            offers=tuple((unmeasured | self._offers).values()),
            allowed=self.task.allowed,
            rejected={settings.describe(): reason for settings, reason in self._rejected.items()},
            cut_short=cut_short,
            with_one_cap=forecast.with_best_cap(arms[best].settings)
            if arms[best].settings.bucket_cap_mb_list
            else None,
            inspection=self.job.inspection,
        )


def _wins(gain: Gain) -> bool:
    """With no interval yet, only a clear gain does."""
    return gain.share > _CLEAR if math.isnan(gain.low) else gain.low > 0 and gain.share > EQUAL
