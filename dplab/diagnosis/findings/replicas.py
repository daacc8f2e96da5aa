"""Faults that change what is learnt, seen in the fingerprints of batches and weights."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding

_LEAST_REPEATS = 3


def check(evidence: Evidence) -> Iterator[Finding]:
    steps, ranks = evidence.whole.tables.steps, len(evidence.ranks)
    batches, weights = (steps[column].reshape(-1, ranks) for column in ("batch_hash", "weights_hash"))

    sampled = np.flatnonzero(weights.all(1))
    apart = sampled[(weights[sampled] != weights[sampled, :1]).any(1)]
    if len(apart):
        yield Finding(
            "drift",
            "The replicas have drifted apart",
            f"Their weights differ from step {steps['step'][apart[0] * ranks]} on.",
            0.0,
            "make every rank apply the same update: the same learning rate, clipping and skipped steps, "
            "and no optimizer step on gradients from no_sync.",
            spoils_training=True,
        )

    # One batch over and over is a benchmark, and no mistake.
    seen = np.asarray(batches.all(1))  # a recording looks at the batches of traced steps, and at each epoch's first
    if len(np.unique(batches[seen, 0])) <= 1:
        return
    if ranks > 1 and (batches[seen] == batches[seen, :1]).all():
        yield Finding(
            "identical_data",
            "All ranks are fed the same data",
            f"Their batches are equal in all {seen.sum():,} steps compared, so {ranks} ranks learn what one would.",
            evidence.step_ms * (ranks - 1) / ranks,
            "give the DataLoader a DistributedSampler, or seed the data by rank.",
            spoils_training=True,
        )
    returns = np.flatnonzero((batches[1:] == batches[0]).all(1)) + 1
    period = next((int(p) for p in returns[:10] if (batches[p:] == batches[:-p])[seen[p:] & seen[:-p]].all()), 0)
    # Both signs are needed: a sampler may be the evaluation's, and a benchmark may cycle through its batches.
    if period and not evidence.settings.set_epoch and len(batches) - period >= _LEAST_REPEATS:
        yield Finding(
            "set_epoch",
            "Every epoch has the same batches in the same order",
            f"They repeat every {period:,} steps.",
            0.0,
            "call sampler.set_epoch(epoch) at the start of each epoch.",
            spoils_training=True,
        )
