"""What a reader should know that a prediction takes for granted."""

from collections.abc import Iterator

from dplab.config.settings import Settings
from dplab.simulation.basis import Basis
from dplab.simulation.network import ASSUMED_CONTENTION
from dplab.simulation.scheduler import Scheduler


def extrapolation(rank: Scheduler) -> str | None:
    link, sizes = rank.network.link, rank.sizes
    return link.extrapolation(min(sizes), max(sizes), rank.network.world_size) if link and sizes else None


def assumptions(basis: Basis, settings: Settings, rank: Scheduler, drawn: int) -> Iterator[str]:
    network, device, own = rank.network, basis.facts.hardware.device, basis.facts.settings
    yield from (*basis.assumptions, *filter(None, [extrapolation(rank)]))
    if not network.idle and network.contention.launch_ms == ASSUMED_CONTENTION[device].launch_ms:
        yield "The slowdown of compute during transfers is assumed; lab.calibrate() measures it."
    if not network.idle and network.slower != 1:
        yield f"As in the run, transfers take {network.slower:.2g} times what the link's figures say."
    if device == "cpu" and settings.half != own.half:
        yield "On a CPU, every precision is taken to compute equally fast."
    if settings.split_embeddings:
        rows = "as one micro-batch suggests" if basis.step_ms else "evenly spread, which is the worst case"
        yield f"Under split_embeddings, a tied head's gradient is taken to come first, and the rows to be {rows}."
    if basis.step_ms is not None:
        yield from _of_a_run(basis, settings)
    if drawn < network.world_size:
        yield f"Of {network.world_size:,} ranks, {drawn} are simulated: typical ones and the slowest."


def _of_a_run(basis: Basis, settings: Settings) -> Iterator[str]:
    own = basis.facts.settings
    reshaped = settings.compute[1:] != own.compute[1:] or basis.is_resized(settings)
    if own.gradient_as_bucket_view and not settings.gradient_as_bucket_view:
        yield "The run had bucket views, so the cost of copying gradients is left out."
    if reshaped and basis.make_profiler:
        yield "Compute is the run's, scaled by the operators' FLOPs and bytes."
        return
    if basis.is_resized(settings):
        yield "Compute and activations are taken to grow in proportion to the batch."
    if settings.param_dtype != own.param_dtype:
        yield "Compute and activations are taken to be the same under autocast as under param_dtype."
    has_peak = basis.facts.hardware.device == "cuda" and (basis.peak_bytes or 0) > 0
    if has_peak and (reshaped or settings.strategy != own.strategy):
        yield "A run shows only the temporaries at its own peak, so this peak may be low; dplab.estimate has them all."
