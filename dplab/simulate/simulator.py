"""From one run to the step under other settings."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dplab.core import buckets, checks
from dplab.core.facts import Facts
from dplab.core.metrics import Floats
from dplab.core.settings import Settings
from dplab.core.timeline import Timeline
from dplab.simulate.drawing import Round, draw_step
from dplab.simulate.profile import expected_maximum, profile_of
from dplab.simulate.replay import ASSUMED_CONTENTION, Network, copied_out_ms, replay

MODELLED = ("bucket_cap_mb", "bucket_cap_mb_list", "link", "accumulate", "no_sync", "gradient_dtype")
LARGEST_WORLD = 2**20
RANKS_DRAWN = 8


class _Outcome(NamedTuple):
    layout: buckets.Layout
    network: Network
    round: Round
    step_ms: float


class Predictor:
    """Does the work that depends only on the run once, for the many predictions of a drag or a search."""

    def __init__(self, run: Timeline) -> None:
        if not isinstance(run, Timeline):
            raise TypeError(f"Cannot predict from a {type(run).__name__}; pass the Timeline that lab.run returned.")
        self.run = run
        self.profile = profile_of(run)
        parameters = run.facts.parameters
        self._own_bytes = np.array([parameter.nbytes for parameter in parameters], np.float64)
        self._elements = np.array([np.prod(parameter.shape) for parameter in parameters], np.float64)
        # Medians of the parts do not add up to the median of the whole, and the model is not the machine.
        self._unexplained_ms = 0.0
        self._unexplained_ms = run.medians["step_ms"] - self.step_ms(run.settings)

    def settings(self, **changes: Any) -> Settings:
        own = self.run.settings
        settings = own.changed(**changes)
        for name in changes:
            if name not in MODELLED and getattr(settings, name) != getattr(own, name):
                raise ValueError(
                    f"The effect of {name}={changes[name]!r} cannot be predicted; measure it with "
                    f"lab.run(workload, {name}={changes[name]!r}) and predict from that run."
                )
        return settings

    def like(self, settings: Settings) -> Settings:
        """The run's settings, changed to give the same step as `settings`."""
        own = self.run.settings
        return self.settings(**vars(replace(settings, steps=own.steps, warmup=own.warmup)))

    def network(self, settings: Settings, world_size: int | None = None) -> Network:
        facts, own = self.run.facts, self.profile.network
        ranks = own.world_size if world_size is None else world_size
        checks.whole_number("world_size", ranks, least=1, most=LARGEST_WORLD)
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
        return Network(link, (link and link.contention) or own.contention, ranks)

    def step_ms(self, settings: Settings, world_size: int | None = None) -> float:
        return self._simulate(settings, self.network(settings, world_size)).step_ms

    def floor_ms(self) -> float:
        """The step if communication were free."""
        return self._simulate(self.run.settings, self.profile.network._replace(link=None)).step_ms

    def timeline(self, settings: Settings, world_size: int | None = None) -> Timeline:
        outcome = self._simulate(settings, self.network(settings, world_size))
        world_size = outcome.network.world_size
        leads_ms = self._leads_ms(world_size)
        ranks = np.linspace(0, world_size - 1, len(leads_ms)).round().astype(int).tolist()
        tables = draw_step(outcome.round, settings, ranks, leads_ms, outcome.step_ms, self.samples(settings))
        return Timeline(self._facts(settings, outcome), tables)

    def samples(self, settings: Settings) -> int:
        """On one rank in one step."""
        return int(np.median(self.run.tables.steps["samples"])) * settings.accumulate // self.run.settings.accumulate

    def extrapolation(self, settings: Settings, world_size: int) -> str | None:
        return _extrapolation(self._simulate(settings, self.network(settings, world_size)))

    def _simulate(self, settings: Settings, network: Network) -> _Outcome:
        profile = self.profile
        layout = buckets.layout(self.run.facts.parameters, profile.ready_order, settings)
        members = np.fromiter((index for bucket in layout for index in bucket), np.intp)
        firsts = np.cumsum([0, *map(len, layout[:-1])])
        own_bytes = np.add.reduceat(self._own_bytes[members], firsts)
        sent_bytes = 2 * np.add.reduceat(self._elements[members], firsts) if settings.gradient_dtype else own_bytes

        # Among more ranks the slowest is slower. Micro-batches under no_sync average their jitter out.
        rounds = settings.rounds
        later = expected_maximum(network.world_size) - expected_maximum(profile.network.world_size)
        lag_ms = later * profile.jitter_ms / np.sqrt(settings.accumulate / rounds)
        slowdown = max(1 + lag_ms / (profile.data_ms + profile.forward_ms + profile.backward_ms), 0.5)

        # A full bucket waits for all earlier ones.
        work_ms = np.maximum.accumulate(np.maximum.reduceat(profile.ready_ms[members], firsts)) * slowdown
        casts = bool(settings.gradient_dtype) - bool(self.run.settings.gradient_dtype)
        # A cast costs about as much as a copy: one before the collective, one after.
        work_ms = np.maximum.accumulate(work_ms + casts * profile.copy_ms_per_byte * np.cumsum(own_bytes))
        replayed = replay(work_ms, sent_bytes, network)
        copy_rate = profile.copy_ms_per_byte * 2.0**casts
        one = Round(
            data_ms=profile.data_ms * slowdown,
            broadcasts=[(n, float(network.times_ms("broadcast", n))) for n in profile.buffer_bytes],
            forward_ms=profile.forward_ms * slowdown,
            quiet_backward_ms=profile.backward_ms * slowdown,
            buckets=replayed,
            nbytes=sent_bytes,
            returns_ms=copied_out_ms(replayed, own_bytes, copy_rate),
            optimizer_ms=profile.optimizer_ms,
        )
        step_ms = one.step_ms(settings.accumulate, rounds) + profile.between_ms + self._unexplained_ms
        return _Outcome(layout, network, one, step_ms)

    def _leads_ms(self, world_size: int) -> Floats:
        """For the ranks that are drawn, how far each is ahead of the slowest, by phase."""
        profile = self.profile
        drawn = min(world_size, RANKS_DRAWN)
        if world_size == profile.network.world_size == len(profile.leads_ms) == drawn:
            return profile.leads_ms * (np.arange(drawn) != profile.leads_ms.sum(1).argmin())[:, None]
        # The others lie around the mean, so that their average wait is that of all ranks.
        phases = np.array([profile.data_ms, profile.forward_ms, profile.backward_ms])
        extra_ms = (expected_maximum(world_size) - expected_maximum(profile.network.world_size)) * profile.jitter_ms
        lead = np.maximum(profile.leads_ms.mean(0) + extra_ms * phases / phases.sum(), 0.0)
        others = np.tile(lead * drawn / max(drawn - 1, 1), (drawn - 1, 1))
        return np.vstack([np.minimum(others, phases * 0.99), np.zeros(3)])

    def _facts(self, settings: Settings, outcome: _Outcome) -> Facts:
        facts, network = self.run.facts, outcome.network
        notes: list[str] = []
        if network.link and not network.idle:
            notes += filter(None, [_extrapolation(outcome)])
            if network.contention is ASSUMED_CONTENTION[facts.hardware.device]:
                notes.append("How much communication slows compute is assumed; lab.calibrate() measures it.")
        if network.world_size > RANKS_DRAWN:
            notes.append(f"{RANKS_DRAWN} ranks stand for the {network.world_size:,}: typical ones and the slowest.")
        return msgspec.structs.replace(
            facts,
            origin="predicted",
            hardware=msgspec.structs.replace(facts.hardware, world_size=network.world_size, backend=""),
            settings=settings.changed(link=network.link, steps=1),
            buckets=outcome.layout,
            gradient_shares=tuple((self.profile.ready_ms / max(self.profile.backward_ms, 1e-9)).tolist()),
            clock_error_ms=0.0,
            assumptions=tuple(notes),
        )


def _extrapolation(outcome: _Outcome) -> str | None:
    link, sizes = outcome.network.link, outcome.round.nbytes
    return link.extrapolation(sizes.min(), sizes.max(), outcome.network.world_size) if link else None


def predict(run: Timeline, *, world_size: int | None = None, **changes: Any) -> Timeline:
    """The step that `run` would take with another bucket size or list, world size, link, accumulation
    count or gradient dtype. What is not named stays as it was."""
    predictor = Predictor(run)
    return predictor.timeline(predictor.settings(**changes), world_size)
