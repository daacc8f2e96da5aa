"""A step from shapes alone, for a model too large to run here."""

from dataclasses import replace
from typing import Any

import msgspec

from dplab import checks
from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.costs.gpus import SOME_DEVICE, SPREAD, Gpu, as_gpu
from dplab.simulation import link_fit
from dplab.simulation.basis import Basis, expected_maximum, simulated
from dplab.simulation.network import ASSUMED_CONTENTION, Network
from dplab.simulation.profile import Profile
from dplab.simulation.shapes.profiler import ShapeProfiler
from dplab.simulation.simulator import Predictor
from dplab.timeline.metadata import Hardware
from dplab.timeline.timeline import Timeline
from dplab.units import format_ms, format_number

UNCERTAINTY = 0.25  # nine in ten of the published steps in docs/benchmarks.md lie within it
_DOUBLINGS = 20.0
_UNMODELLED = ("compile", "powersgd_rank", "sync_batch_norm", "fused_optimizer")


def estimate(
    workload: Workload | str,
    *,
    gpu: Gpu | str | None = None,
    step_ms: float | None = None,
    tflops: float | None = None,
    world_size: int = 1,
    device: str = "cuda",
    **settings: Any,
) -> Timeline:
    """Price each operator of one step on `gpu`, and follow its tensors. `settings` are those of `Lab.run`.

    Compute is scaled to `step_ms`, a known step with these ranks and settings, or to the `tflops` that it achieves.
    """
    predictor = Predictor(estimated_basis(workload, gpu, step_ms, tflops, world_size, device, settings))
    return predictor.timeline(predictor.settings(**settings))


def estimated_basis(
    workload: Workload | str,
    gpu: Gpu | str | None,
    step_ms: float | None = None,
    tflops: float | None = None,
    world_size: int = 1,
    device: str = "cuda",
    given: dict[str, Any] | None = None,
) -> Basis:
    if (step_ms is not None and tflops is not None) or (gpu is None and step_ms is None and tflops is None):
        raise ValueError(
            "Pass gpu=, such as 'h100-80gb'; or either step_ms, a known step time, or the tflops achieved."
        )
    step_ms = None if step_ms is None else checks.amount("step_ms", step_ms, "ms")
    tflops = None if tflops is None else checks.amount("tflops", tflops, "TFLOP/s")
    named, settings = gpu and as_gpu(gpu), Settings(steps=1).changed(**given or {})
    if unmodelled := [name for name in _UNMODELLED if getattr(settings, name)]:
        raise ValueError(
            f"The effect of {unmodelled[0]} cannot be estimated; leave it out, or measure it with lab.run."
        )
    ranks, device = checks.whole_number("world_size", world_size, least=1), checks.one_of("device", device, SOME_DEVICE)
    if ranks > 1 and not settings.link:
        raise ValueError(f"world_size={ranks} needs a link=, such as 'nvlink-h100' or a dplab.Link.")
    network = Network(settings.link, (settings.link and settings.link.contention) or ASSUMED_CONTENTION[device], ranks)
    profiler = ShapeProfiler(workload, named or SOME_DEVICE[device], device)
    profile, model = profiler.profile(settings), profiler.description(settings)
    flops = (profile.flops + profile.recomputed_flops) * settings.accumulate
    if tflops and not flops:
        raise ValueError("The model has no matrix product or convolution to count; pass gpu= or step_ms=.")
    if known_ms := step_ms or (tflops and flops / tflops / 1e9):
        profile = _scaled_to(known_ms, profile, settings, network)
    else:
        profile = profile.scaled(slowest := 1 + SPREAD * expected_maximum(ranks), slowest, 1.0)
    how = f"scaled to a step of {format_ms(known_ms)}" if known_ms else "each operator priced by its FLOPs and bytes"
    work = f"{format_number(profile.flops / 1e12)} TFLOP in a micro-batch of {profile.samples:,}"
    notes = (f"Estimated from shapes: {work}, {how}. Expect the time within {UNCERTAINTY:.0%}.", *model.notes)
    notes += tuple(profiler.notes)
    hardware = Hardware(ranks, device, "", "an assumed GPU" if device == "cuda" else "CPU")
    if named:
        hardware = msgspec.structs.replace(hardware, device_name=named.name, device_bytes=named.nbytes)
    return Basis(
        facts=model.facts(hardware, settings, origin="predicted", uncertainty=UNCERTAINTY, notes=notes),
        profile=profile if named else replace(profile, ms_at_peak=0.0),
        network=network,
        spread=SPREAD * bool(named),
        make_profiler=lambda: profiler,
    )


def _scaled_to(step_ms: float, profile: Profile, settings: Settings, network: Network) -> Profile:
    def scaled(factor: float) -> Profile:
        return replace(profile.scaled(factor, factor, factor), copy_ms_per_byte=profile.copy_ms_per_byte * factor)

    def takes_ms(factor: float) -> float:
        return simulated(scaled(factor), settings, network).now

    if takes_ms(0.0) >= step_ms:
        raise ValueError(
            f"On this link the collectives alone take {format_ms(takes_ms(0.0))}, more than the step's "
            f"{format_ms(step_ms)}; pass the link that the job had."
        )
    factor = 2 ** link_fit.bisect(lambda doublings: takes_ms(2**doublings) > step_ms, -_DOUBLINGS, _DOUBLINGS)
    return scaled(factor * step_ms / takes_ms(factor))
