"""The steps of a run that a prediction can start from, or the reason that it has none."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dplab.config.settings import Settings
from dplab.timeline import metrics
from dplab.timeline.metadata import Parameter
from dplab.timeline.metrics import Floats
from dplab.timeline.tables import COLLECTIVES, KINDS, PURPOSES, Table, Tables, is_kind
from dplab.timeline.timeline import Timeline

_STEPS_USED = 64
_NEGLIGIBLE_BYTES = 2**16


def steady_steps(run: Timeline) -> Tables:
    """The traced steps that are like all others, less what tracing added to them."""
    return _without_tracing_cost(run, _regular(run))


def _without_tracing_cost(run: Timeline, tables: Tables) -> Tables:
    """Where in a traced step its extra time went is unknown, so all of it shrinks alike."""
    ratio = run.medians["step_ms"] / np.median(Timeline(run.facts, tables).step_ms) if len(run.untraced_ms) else 1.0
    if ratio >= 1:
        return tables
    steps, spans = tables.steps.copy(), tables.spans.copy()
    for table, column in itertools.product((steps, spans), ("start_ms", "end_ms")):
        table[column] *= ratio
    return replace(tables, steps=steps, spans=spans)


def why_no_profile(settings: Settings, parameters: Iterable[Parameter]) -> str:
    """The reason that nothing can be predicted from such a run, if any."""
    if settings.powersgd_rank or settings.sync_batch_norm or settings.all_reduce != "backend":
        return f"A run of {settings.describe()} has collectives that are not simulated; predict from one without them."
    if sparse := [parameter.name for parameter in parameters if parameter.sparse]:
        return f"{sparse[0]} has sparse gradients, whose size depends on the data; measure with lab.run."
    return ""


def _regular(run: Timeline) -> Tables:
    facts, settings = run.facts, run.settings
    if reason := why_no_profile(settings, facts.parameters):
        raise ValueError(reason)
    if "powersgd" in facts.observed.comm_hook.lower():
        raise ValueError(
            "This job sends its gradients by PowerSGD, which is not simulated; record it without that hook."
        )
    if facts.observed.models > 1:
        raise ValueError(f"This job has {facts.observed.models} wrapped models; only a step of one can be predicted.")
    if not run.traced.any():
        raise ValueError("No step of this run could be traced, for the reason in its notes; measure without that.")
    is_ddp, tables = settings.spec.bucket_order == "ddp", run.tables
    settled = facts.gradient_shares and facts.buckets and not tables.only(run.step_numbers[-1]).provisional().any()
    if facts.origin == "imported" and not (is_ddp and settled):
        raise ValueError(" ".join(["This trace shows no DDP buckets and their sizes.", *facts.notes]))
    if (is_ddp and not settled) or not facts.parameters:
        raise ValueError("This run has no step on DDP's final buckets; measure more steps, and not with warmup=0.")
    tables = metrics.without_paused_collectives(tables.last_traced(_STEPS_USED))
    spans, ranks = tables.spans, len(np.unique(tables.steps["rank"]))
    partial_groups = any(0 < len(group.ranks) < facts.hardware.world_size for group in tables.groups)
    if (
        partial_groups
        and spans["group"][spans["bucket"] >= 0].any()
        and not (settings.shard_size or settings.spec.hybrid)
    ):
        raise ValueError("This run's buckets go to only some of the ranks, which cannot be predicted; measure it.")
    of_strategy = np.isin(
        spans["purpose"], [PURPOSES.index(own) for own in ("weights", "row_mask" if is_ddp else "gradients")]
    )
    of_strategy |= (spans["bucket"] >= 0) | tables.provisional() | is_kind(spans, "broadcast", "barrier")
    others = spans[is_kind(spans, *COLLECTIVES) & ~of_strategy]
    if len(
        large := others[
            (others["nbytes"] > _NEGLIGIBLE_BYTES) | ~((others["nbytes"] > 0) | is_kind(others, "all_reduce"))
        ]
    ):
        raise ValueError(
            f"This run has large collectives besides its strategy's ({KINDS[large['kind'][0]]}), whose cost under "
            "other settings is unknown; measure those settings."
        )

    def per_step(which: Table, weights: Table | None = None) -> Floats:
        return np.bincount(np.searchsorted(numbers, spans["step"][which]), weights, len(numbers)) / ranks

    numbers, queued = np.unique(tables.steps["step"]), is_kind(spans, "queued") & (spans["bucket"] >= 0)
    regular = tables.steps["traced"][::ranks] & (per_step(is_kind(spans, "backward")) == settings.accumulate)
    if is_ddp:
        regular &= per_step(is_kind(spans, "queued")) == len(facts.buckets) * settings.grad_syncs_per_step
        whole = facts.bucket_bytes()[: len(facts.buckets) - bool(facts.split_tables)]  # the number of rows varies
        queued &= spans["bucket"] < len(whole)
        regular &= per_step(queued, spans["nbytes"][queued]) == sum(whole) * settings.grad_syncs_per_step
    if not regular.any():
        raise ValueError("No step of this run sends plain buckets, as under a hook of its own; measure without it.")
    unpaused = regular & ~np.isin(numbers, np.array(run.step_numbers)[run.paused])
    return tables.among(numbers[unpaused if unpaused.any() else regular])
