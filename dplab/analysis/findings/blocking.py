"""Collectives that stop forward or backward: buffer broadcasts and synchronised BatchNorm."""

from collections.abc import Iterator

import numpy as np

from dplab.analysis.evidence import Evidence, Finding
from dplab.core.tables import KIND, is_kind
from dplab.core.units import format_bytes


def check(evidence: Evidence) -> Iterator[Finding]:
    collectives = evidence.collectives
    buffers = evidence.named("buffers")
    if evidence.matters(cost_ms := evidence.exposed_ms(buffers), 0.05):
        evidence.explained_ms += cost_ms
        nbytes = collectives["nbytes"][buffers].sum() / len(evidence.run.tables.steps)
        yield Finding(
            "buffer_broadcast",
            "Broadcasting buffers is costly",
            f"Before forward, rank 0 sends {format_bytes(nbytes)} of buffers, which takes {evidence.share(cost_ms)}.",
            cost_ms,
            "pass forward_sync_buffers=False (broadcast_buffers=False before torch 2.13), if the buffers are "
            "constants or may differ between ranks.",
        )

    if evidence.settings.traits.stage >= 2 or evidence.settings.strategy.startswith("deepspeed"):
        return
    own = is_kind(collectives, "all_reduce", "all_gather") & (collectives["bucket"] < 0)
    spans = evidence.run.tables.spans
    forwards = spans[(spans["kind"] == KIND["forward"]) & (spans["rank"] == evidence.ranks[0])]
    starts = collectives["start_ms"][own & (collectives["rank"] == evidence.ranks[0])]
    inside = np.searchsorted(forwards["start_ms"], starts) - np.searchsorted(forwards["end_ms"], starts)
    # Each of them also waits for the slowest rank; that is their cost unless one rank is always the slowest.
    straggles = any(finding.name == "straggler" for finding in evidence.found)
    if inside.sum() >= max(len(forwards), 1) and evidence.matters(
        cost_ms := evidence.exposed_ms(own, with_peer_wait=not straggles), 0.08
    ):
        evidence.explained_ms += evidence.exposed_ms(own)
        yield Finding(
            "sync_batch_norm",
            "Synchronised BatchNorm, or a layer like it, is costly",
            f"{evidence.count_per_step(own)} collectives stop forward and backward, for {evidence.share(cost_ms)}.",
            cost_ms,
            "use plain BatchNorm if each rank has about 16 samples or more, or else GroupNorm.",
        )
