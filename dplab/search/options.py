"""What the tuner may change, and what each change needs consent for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dplab import checks
from dplab.config.settings import Settings
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.observations import Inspection

Changes = dict[str, Any]
_POWERSGD_RANK = 4
_WORTH_FUSING = 0.01
_MORE_ACCUMULATION = (2, 4, 8)
# They say where a job stands, and are tuned even if they are given.
_STARTING_POINTS = frozenset({"find_unused_parameters", "batch_size", "accumulate", "strategy"})


class Job(NamedTuple):
    """What the first steps have shown."""

    facts: RunMetadata
    inspection: Inspection
    has_constant_buffers: bool
    batch_size: int  # 0 if unknown
    optimizer_share: float  # of the step


class Option(NamedTuple):
    name: str
    # The ways to change these settings, the preferred first. Settings that would clash are turned off.
    variants: Callable[[Settings, Job], list[Changes]]
    simulated: bool = False
    changes: str = ""  # about the result; if anything, it needs consent


def ddp_arguments(settings: Settings, job: Job) -> Changes:
    """Those that can only save time."""
    found: Changes = {"gradient_as_bucket_view": True}
    if job.has_constant_buffers:
        found["forward_sync_buffers"] = False
    if settings.find_unused_parameters and not job.facts.has_unused_parameters:
        found["find_unused_parameters"] = False
    return found


def _static_graph(settings: Settings, _: Job) -> list[Changes]:
    """It gains only where it can take the place of the search for unused parameters."""
    return [{"static_graph": True, "find_unused_parameters": False}] * settings.find_unused_parameters


def _larger_micro_batches(settings: Settings, job: Job) -> list[Changes]:
    count = settings.accumulate if job.batch_size and job.inspection.can_resize_batches else 1
    fewer = [own for own in range(1, count) if count % own == 0]
    return [{"accumulate": own, "batch_size": job.batch_size * count // own} for own in fewer]


def _fused(_: Settings, job: Job) -> list[Changes]:
    return [{"fused_optimizer": True}] * (job.inspection.can_fuse and job.optimizer_share > _WORTH_FUSING)


def _compiled(settings: Settings, _: Job) -> list[Changes]:
    cap = settings.bucket_cap_mb and max(settings.bucket_cap_mb, 1.0)
    return [{"compile": True, "bucket_cap_mb": cap}] * (not settings.compile)


def _powersgd(settings: Settings, _: Job) -> list[Changes]:
    # Its several collectives for each bucket favour few buckets.
    return [{"powersgd_rank": _POWERSGD_RANK, "gradient_dtype": None, "split_embeddings": False, "bucket_cap_mb": None}]


def _half(name: str) -> Callable[[Settings, Job], list[Changes]]:
    return lambda settings, job: [{name: job.inspection.half}] * (not getattr(settings, name))


def _more_accumulation(settings: Settings, _: Job) -> list[Changes]:
    dynamic = {"static_graph": False, "find_unused_parameters": True} if settings.static_graph else {}
    return [{"accumulate": settings.accumulate * factor} | dynamic for factor in _MORE_ACCUMULATION]


DDP_ONLY = (Option("static_graph", _static_graph),)
EXACT = (
    Option("batch_size", _larger_micro_batches),
    Option("fused_optimizer", _fused),
    Option("split_embeddings", lambda _, job: [{"split_embeddings": True}] * bool(job.facts.lookups), simulated=True),
)
# What changes compute comes first, and what lengthens every later trial comes last.
BY_CONSENT = (
    Option("autocast", _half("autocast"), changes="computes in 16 bits"),
    Option("compile", _compiled, changes="fuses operators, which changes rounding and dropout's masks"),
    Option("gradient_dtype", _half("gradient_dtype"), True, "rounds the gradients to 16 bits"),
    Option("powersgd_rank", _powersgd, changes="sends a low-rank approximation of the gradients"),
    Option(
        "strategy",
        lambda *_: [{"strategy": name} for name in ("zero1", "zero2", "fsdp")],
        True,
        "shards the optimizer's state or the weights, and so the checkpoints",
    ),
    Option("accumulate", _more_accumulation, True, "enlarges the global batch"),
)


def allowed_names(allow: Iterable[str] | str) -> frozenset[str]:
    names = [option.name for option in BY_CONSENT]
    if not isinstance(allow, Iterable):
        raise TypeError(f"allow={allow!r} is not a list; pass 'all', or names from: {', '.join(names)}.")
    given = [part.strip() for part in allow.split(",")] if isinstance(allow, str) else list(allow)
    given = [checks.one_of("option in allow", own, [*names, "all"]) for own in given]
    return frozenset(names if "all" in given else given)


def held_names(given: Iterable[str], allowed: frozenset[str]) -> frozenset[str]:
    return frozenset(given) - _STARTING_POINTS - allowed


def applied(settings: Settings, variants: Iterable[Changes], held: frozenset[str]) -> Iterator[Settings]:
    """Without those that cannot be, or that would change a setting that is held."""
    for changes in variants:
        with suppress(ValueError):
            new = settings.under(changes.get("strategy", settings.strategy)).changed(**changes)
            if new != settings and all(getattr(new, name) == getattr(settings, name) for name in held):
                yield new
