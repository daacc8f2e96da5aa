"""Sentences that explain a step's buckets."""

import numpy as np

from dplab.timeline.metadata import Parameter, RunMetadata
from dplab.timeline.metrics import transfer_starts
from dplab.timeline.tables import Tables, is_kind
from dplab.units import MIB, format_bytes, format_ms, format_number

_NOTICEABLE_SHARE_OF_STEP = 0.02


def remarks(facts: RunMetadata, step: Tables) -> list[str]:
    if (
        not facts.buckets
        or not facts.knows_each_gradient
        or not facts.settings.can_change_buckets
        or facts.settings.powersgd_rank
    ):
        return []
    tensor = tail_tensor(facts)
    return [remark for remark in (_tail(facts, step, tensor), _oversized(facts, tensor)) if remark]


def tail_tensor(facts: RunMetadata) -> Parameter | None:
    """The tensor that makes up most of the last gradients, if no smaller cap could start it much sooner."""
    if facts.split_tables:
        return None
    # What follows the tensor, such as a layer's bias, does not make it any less the tail.
    last = [facts.parameters[index] for index in facts.ready_order()[-3:]]
    largest = max(last, key=lambda parameter: parameter.nbytes)
    later_bytes = sum(parameter.nbytes for parameter in last[last.index(largest) + 1 :])
    dominates = 2 * largest.nbytes > sum(parameter.nbytes for parameter in last)
    return largest if dominates and later_bytes < largest.nbytes / 4 else None


def _tail(facts: RunMetadata, step: Tables, tensor: Parameter | None) -> str | None:
    number = len(facts.buckets) - 1
    spans = step.spans[is_kind(step.spans, "all_reduce") & (step.spans["bucket"] == number)]
    if facts.hardware.world_size == 1 or not len(spans):
        return None
    took_ms = float(np.mean(spans["end_ms"] - transfer_starts(spans)))
    nbytes = facts.bucket_bytes()[-1]
    inside = tensor and facts.parameters.index(tensor) in facts.buckets[-1]
    tensor = tensor if tensor and inside and 2 * facts.sent_bytes(tensor) > nbytes else None
    if not tensor and took_ms < _NOTICEABLE_SHARE_OF_STEP * np.mean(step.steps["end_ms"] - step.steps["start_ms"]):
        return None
    text = f"Bucket {number} ({format_bytes(nbytes)}) is the tail: it starts after backward, so its "
    text += f"{format_ms(took_ms)} of transfer are fully exposed."
    if facts.split_tables:
        text += " It holds only the embeddings' rows that were looked up."
    if tensor:
        text += f" {tensor.title} is {facts.sent_bytes(tensor) / nbytes:.0%} of it, and no cap can split a tensor."
    return text


def _oversized(facts: RunMetadata, tail: Parameter | None) -> str | None:
    cap = facts.settings.bucket_cap_mb
    largest = max(facts.parameters, key=lambda parameter: parameter.nbytes)
    if cap is None or largest.nbytes <= 2 * cap * MIB or largest is tail:
        return None
    return (
        f"{largest.title} is {format_bytes(largest.nbytes)}, so its bucket exceeds the cap of "
        f"{format_number(cap)} MiB: a bucket closes once it reaches the cap, and no cap can split a tensor."
    )
