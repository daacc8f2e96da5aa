"""From one run or estimate to the step under other settings."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dplab import checks
from dplab.config.settings import Compute, Settings
from dplab.simulation import drawing
from dplab.simulation.assumptions import assumptions, extrapolation
from dplab.simulation.basis import Basis, expected_maximum
from dplab.simulation.measured import basis_of
from dplab.simulation.network import Network
from dplab.simulation.scheduler import Scheduler
from dplab.simulation.schedules.base import Schedule, schedule_of
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.metrics import Floats
from dplab.timeline.timeline import Timeline

MODELLED = ("strategy", "bucket_cap_mb", "bucket_cap_mb_list", "link", "accumulate", "no_sync", "gradient_dtype",
            "gradient_as_bucket_view", "shard_size", "reduce_dtype", "batch_size", "forward_sync_buffers",
            "split_embeddings")  # fmt: skip
LARGEST_WORLD = 2**16
RANKS_DRAWN = 8
_NO_LEAD = 0.002  # of a micro-batch


class Outcome(NamedTuple):
    schedule: Schedule
    slowest: Scheduler
    slowdown: float
    step_ms: float


class Predictor:
    """Does the work that depends only on the basis once, for the many predictions of a drag or a search."""

    def __init__(self, source: Timeline | Basis) -> None:
        if not isinstance(source, Timeline | Basis):
            raise TypeError(f"Cannot predict from a {type(source).__name__}; pass the Timeline that lab.run returned.")
        self.run = source if isinstance(source, Timeline) else None
        if isinstance(source, Timeline):
            source.simulated_from = source.simulated_from or basis_of(source)
        self.basis: Basis = source.simulated_from if isinstance(source, Timeline) else source
        self.facts = source.facts
        """Of the source, whose settings are the defaults. A prediction's differ from its basis's."""
        self.profile = self.basis.profile
        self._costs: dict[Network, dict[Any, Any]] = {}

    def settings(self, **changes: Any) -> Settings:
        facts, basis = self.facts, self.basis
        own = facts.settings.under(changes.get("strategy", facts.settings.strategy))
        if not own.half and not changes.keys() & {"autocast", "param_dtype"}:  # the strategy has no param_dtype
            own = own.changed(autocast=facts.settings.half)
        settings = own.changed(**changes)
        if not facts.knows_each_gradient and settings.ddp_kwargs() != facts.settings.ddp_kwargs():
            raise ValueError(" ".join(["This trace allows no other buckets than its own.", *facts.notes]))
        if settings.spec.sharder and basis.facts.origin == "imported":
            raise ValueError(
                "A trace does not show the model's blocks; use dplab.record or lab.run, and predict from that."
            )
        if settings.spec.sharder and facts.frozen_bytes > 0.01 * facts.trained_bytes and not facts.frozen:
            raise ValueError("FSDP also gathers frozen weights, which this older run does not list; measure it again.")
        if facts.settings.compile and not own.compile:
            raise ValueError(
                f"This run was compiled, and {own.strategy} would not be; predict from a run that was not."
            )
        if settings.split_embeddings and not self.profile.lookups:
            raise ValueError(
                "This run shows no lookups in an embedding that could be split. A compiled run, a trace and a sharded "
                "run never do; measure with lab.run(workload, split_embeddings=True)."
            )
        for name in changes.keys() - {*MODELLED, *Compute._fields}:
            if getattr(settings, name) != getattr(own, name):
                raise ValueError(
                    f"The effect of {name}={changes[name]!r} cannot be predicted; "
                    f"measure it with lab.run(workload, {name}={changes[name]!r})."
                )
        if not basis.make_profiler and (
            basis.needs_shapes(settings) or (settings.batch_size and not self.profile.samples)
        ):
            raise ValueError(
                "That change needs the model's shapes, which a file does not hold. "
                "Use dplab.estimate(workload, step_ms=...) with this run's step and settings, and predict from that."
            )
        return settings

    def like(self, settings: Settings) -> Settings:
        """The run's settings, changed to give the same step as `settings`."""
        own = self.facts.settings
        return self.settings(**vars(replace(settings, steps=own.steps, warmup=own.warmup, trace_every=own.trace_every)))

    def network(self, settings: Settings, world_size: int | None = None) -> Network:
        facts, own = self.basis.facts, self.basis.network
        ranks = self.facts.hardware.world_size if world_size is None else world_size
        ranks = checks.whole_number("world_size", ranks, least=1, most=LARGEST_WORLD)
        if ranks != own.world_size and facts.hardware.shared_gpu:
            raise ValueError(
                "This run's ranks took turns on a GPU, so it does not show one GPU's own speed; "
                "measure with Lab(world_size=1) and predict from that run."
            )
        link = settings.link or facts.calibration or (None if facts.settings.link else own.link)
        if link is None and ranks > 1:
            raise ValueError(
                "This run measured no real link; pass link= a preset such as 'ethernet-10g', a dplab.Link, "
                "or the result of lab.calibrate()."
            )
        if link == own.link:
            return own._replace(world_size=ranks)
        return Network(link, (link and link.contention) or own.contention, ranks)

    def step_ms(self, settings: Settings, world_size: int | None = None) -> float:
        return self.simulate(settings, self.network(settings, world_size), memory=False).step_ms

    def floor_ms(self) -> float:
        """The step if communication were free."""
        free = self.basis.network._replace(link=None, world_size=self.facts.hardware.world_size)
        return self.simulate(self.facts.settings, free).step_ms

    def samples(self, settings: Settings) -> int:
        """On one rank in one step."""
        return self.basis.profile_for(settings).samples * settings.accumulate

    def extrapolation(self, settings: Settings, world_size: int) -> str | None:
        return extrapolation(self.simulate(settings, self.network(settings, world_size), memory=False).slowest)

    @cached_property
    def _unexplained_ms(self) -> float:
        """Medians of the parts do not add up to the median of the whole, and the model is not the machine."""
        basis = self.basis
        return basis.step_ms - self._simulate(basis.facts.settings, basis.network).step_ms if basis.step_ms else 0.0

    def simulate(self, settings: Settings, network: Network, *, memory: bool = True) -> Outcome:
        outcome = self._simulate(settings, network, memory=memory)
        return outcome._replace(step_ms=max(outcome.step_ms + self._unexplained_ms, outcome.step_ms / 2))

    def _simulate(self, settings: Settings, network: Network, *, memory: bool = False) -> Outcome:
        basis, profile = self.basis, self.basis.profile_for(settings)
        # Among more ranks the slowest is slower. Micro-batches under no_sync average their jitter out.
        lag_ms = self._extra_lag_ms(network.world_size) / (settings.accumulate / settings.grad_syncs_per_step) ** 0.5
        slowdown = (
            max(1 + lag_ms / (profile.data_ms + profile.forward_ms + profile.backward_ms), 0.5) if lag_ms else 1.0
        )
        slowdown *= basis.slowest_of(network.world_size)
        schedule = schedule_of(profile, settings, network.world_size)
        schedule.step(
            rank := Scheduler(network, speeds=[slowdown] * 3, memory=memory, costs=self._costs.setdefault(network, {}))
        )
        step_ms = rank.now + profile.between_ms
        if settings.can_change_buckets and not network.idle and network.link == basis.network.link:
            step_ms += settings.grad_syncs_per_step * max(basis.tail_error_ms, -rank.tail_ms)
        return Outcome(schedule, rank, slowdown, step_ms)

    def timeline(self, settings: Settings, world_size: int | None = None) -> Timeline:
        network = self.network(settings, world_size)
        outcome = schedule, quick, slowdown, step_ms = self.simulate(settings, network, memory=False)
        profile, costs = schedule.profile, self._costs[network]
        # Where the measured step was shorter than the sum of its parts, forward gives way.
        speeds = np.full(3, slowdown)
        speeds[1] = max(slowdown + min(step_ms - quick.now, 0) / max(settings.accumulate * profile.forward_ms, 1e-9), 0)
        knows_peak = not np.isnan(self.basis.peak_bytes or 0)
        memory = knows_peak or bool(self.basis.facts.memory)
        schedule.step(slowest := Scheduler(network, speeds=speeds.tolist(), detail=True, memory=memory, costs=costs))
        if (room := drawing.MOST_SPANS // drawing.count_spans(slowest)) < 1:
            raise ValueError(
                f"This step would have {drawing.count_spans(slowest):,} spans, and at most {drawing.MOST_SPANS:,} are "
                "drawn; use larger buckets or fewer micro-batches."
            )
        drawn = min(network.world_size, RANKS_DRAWN if room >= RANKS_DRAWN else 2 if room >= 2 else 1)
        numbers = np.linspace(0, network.world_size - 1, drawn).round().astype(int).tolist()
        alike: dict[tuple[Any, ...], Scheduler] = {(0.0, 0.0, 0.0, True): slowest}
        ranks = {}
        for number, lead in zip(numbers, self._leads(network.world_size, drawn), strict=True):
            if (key := (*lead, number == 0 or not slowest.has_work_of_root)) not in alike:
                own = (speeds * (1 - lead)).tolist()
                alike[key] = Scheduler(
                    network, speeds=own, detail=True, memory=False, leader=slowest, is_root=key[-1], costs=costs
                )
                schedule.step(alike[key])
            ranks[number] = alike[key]
        step_ms = max(step_ms, slowest.now)
        counts = (own * settings.accumulate for own in (profile.samples, profile.tokens))
        tables = drawing.tables_of(ranks, step_ms, *counts, round(slowest.peak) * knows_peak)  # type: ignore[call-arg]
        facts = msgspec.structs.replace(
            self._facts(settings, outcome, drawn),
            memory=(drawing.held_by(slowest),) if self.basis.facts.memory or not self.basis.step_ms else (),
            memory_over_time=drawing.memory_over_time(slowest, step_ms) if knows_peak else None,
        )
        predicted = Timeline(facts, tables, self.run.files if self.run else ())
        predicted.basis, predicted.simulated_from = self.run and (self.run.basis or self.run), self.basis
        return predicted

    def _extra_lag_ms(self, world_size: int) -> float:
        basis = self.basis
        more = basis.jitter_ms and expected_maximum(world_size) - expected_maximum(basis.network.world_size)
        return more * basis.jitter_ms

    def _leads(self, world_size: int, drawn: int) -> Floats:
        """For the ranks that are drawn, the share of each phase by which it is ahead of the slowest."""
        leads, phases = self.basis.leads_ms, np.maximum(self.profile.phases_ms, 1e-9)
        if world_size == self.basis.network.world_size == len(leads) == drawn:
            leads = leads * (np.arange(drawn) != leads.sum(1).argmin())[:, None]
        else:  # the others lie around the mean, so that their average wait is that of all ranks
            lead = np.maximum(leads.mean(0) + self._extra_lag_ms(world_size) * phases / phases.sum(), 0.0)
            leads = np.vstack([np.tile(lead * drawn / max(drawn - 1, 1), (drawn - 1, 1)), np.zeros(3)])
        return (leads / phases).clip(0, 0.99) * (leads.sum(1, keepdims=True) > _NO_LEAD * phases.sum())

    def _facts(self, settings: Settings, outcome: Outcome, drawn: int) -> RunMetadata:
        facts, network, profile = self.basis.facts, outcome.slowest.network, outcome.schedule.profile
        replace = msgspec.structs.replace
        inherited = facts.origin == "predicted"
        return replace(
            facts,
            origin="predicted",
            hardware=replace(facts.hardware, world_size=network.world_size, backend="", hosts=()),
            settings=settings.changed(link=network.link, steps=1),
            observed=replace(facts.observed, wrapper="", events=(), before_ms=0.0),
            parameters=tuple(profile.parameters),
            buckets=outcome.schedule.buckets,
            row_bytes=outcome.schedule.row_bytes,
            lookups=tuple(profile.lookups) if profile.lookups_scale == 1 else (),
            gradient_shares=tuple((profile.ready_ms / max(profile.backward_ms, 1e-9)).tolist()),
            moments=round(profile.update.state),
            ms_at_peak=profile.ms_at_peak * settings.accumulate,
            has_loss=False,
            hidden_waits=(),
            untraced_step_ms=(),
            clock_error_ms=0.0,
            notes=facts.notes if inherited else tuple(f"Of the run behind this: {note}" for note in facts.notes),
            caveats=(),
            assumptions=tuple(assumptions(self.basis, settings, outcome.slowest, drawn)),
        )


def predict(run: Timeline, *, world_size: int | None = None, **changes: Any) -> Timeline:
    """The step that a run, recording or estimate would take with other ranks, another link or other settings.

    What is not named stays as it was.
    """
    predictor = Predictor(run)
    return predictor.timeline(predictor.settings(**changes), world_size)
