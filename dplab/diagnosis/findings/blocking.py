"""Collectives that hold compute up: buffer broadcasts, synchronised BatchNorm, and the loop's own."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.timeline.tables import COLLECTIVES, KIND, PURPOSES, is_kind
from dplab.units import format_bytes


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _buffers(evidence)
    if not evidence.settings.spec.sharder:
        yield from _others(evidence)


def _buffers(evidence: Evidence) -> Iterator[Finding]:
    buffers = evidence.named("buffers")
    if evidence.matters(cost_ms := evidence.exposed_ms(buffers), 0.05):
        nbytes = evidence.collectives["nbytes"][buffers].sum() / len(evidence.run.tables.steps)
        yield Finding(
            "buffer_broadcast",
            "Broadcasting buffers is costly",
            f"Before forward, rank 0 sends {format_bytes(nbytes)} of buffers, which takes {evidence.share(cost_ms)}.",
            cost_ms,
            "pass forward_sync_buffers=False (broadcast_buffers=False before torch 2.13), if the buffers are "
            "constants or may differ between ranks.",
            explains_ms=cost_ms,
        )


def _others(evidence: Evidence) -> Iterator[Finding]:
    collectives = evidence.collectives
    spans = evidence.run.tables.spans
    ddps = evidence.run.tables.provisional()[is_kind(spans, *COLLECTIVES)] | evidence.unused_maps
    own = is_kind(collectives, "all_reduce", "all_gather") & (collectives["bucket"] < 0) & ~ddps
    own &= np.isin(collectives["purpose"], [PURPOSES.index(""), PURPOSES.index("own")])
    forwards = spans[(spans["kind"] == KIND["forward"]) & (spans["rank"] == evidence.ranks[0])]
    starts = collectives["start_ms"][own & (collectives["rank"] == evidence.ranks[0])]
    inside = np.searchsorted(forwards["start_ms"], starts) - np.searchsorted(forwards["end_ms"], starts)
    # Each of them also waits for the slowest rank; that is their cost unless a finding already counts it.
    straggles = any(finding.name in ("straggler", "uneven_work") for finding in evidence.found)
    cost_ms = evidence.exposed_ms(own, with_peer_wait=not straggles)
    if not evidence.matters(cost_ms, 0.08):
        return
    count, share = evidence.count_per_step(own), evidence.share(cost_ms)
    if inside.sum() >= max(len(forwards), 1):
        name, title = "sync_batch_norm", "Synchronised BatchNorm, or a layer like it, is costly"
        seen = f"{count} collectives stop forward and backward, for {share}."
        fix = "use plain BatchNorm if each rank has about 16 samples or more, or else GroupNorm."
    elif (collectives["bucket"] >= 0).any():  # else these may be the gradients' own
        name, title = "extra_collectives", "The loop's own collectives are costly"
        nbytes = collectives["nbytes"][own].sum() / len(evidence.run.tables.steps)
        seen = f"Besides its buckets, a step has {count:,}, of {format_bytes(nbytes)} in all, for {share}."
        fix = "remove any all-reduce of gradients, which DDP has averaged; join metrics in one tensor, every few steps."
    else:
        return
    yield Finding(name, title, seen, cost_ms, fix, explains_ms=evidence.exposed_ms(own))
