"""Faults that change what is learnt, seen in the fingerprints of batches and weights."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.diagnosis.options import spelled

_LEAST_REPEATS = 3


def check(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.facts.origin == "imported":
        yield evidence.needs_recording("drift", "identical_data", "set_epoch")
    elif evidence.facts.origin == "measured":
        yield from _weights(evidence)
        yield from _batches(evidence)


def _weights(evidence: Evidence) -> Iterator[Outcome]:
    observed, traffic, spec = evidence.observed, evidence.traffic, evidence.settings.spec
    weights = evidence.run.tables.steps["weights_hash"].reshape(evidence.work.shape)
    sampled = np.flatnonzero(weights.all(1))
    meant = "PostLocalSGDOptimizer" in observed.optimizers or "localsgd" in observed.comm_hook.lower()
    if evidence.run.world_size == 1 or meant or (spec.sharder and observed.wrapper != "HSDP" and not len(sampled)):
        return
    unwrapped, own = observed.wrapper == "no wrapper", np.flatnonzero(traffic.of_purpose("own"))
    if (
        len(evidence.ranks) == 1
        or not len(sampled)
        or (unwrapped and len(own) and traffic.phase_of(int(own[0])) == "forward")
    ):
        yield Unchecked(("drift",), "No weights that two ranks should share were compared.")
        return
    apart = sampled[(weights[sampled] != weights[sampled, :1]).any(1)]
    if not len(apart):
        return
    seen = f"Their weights differ from step {evidence.work.numbers[apart[0]]} on."
    if names := observed.unsynchronised:
        seen += f" DDP does not all-reduce {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}, "
        seen += "which it found frozen or missing."
        fix = "wrap the model again after unfreezing or adding a layer."
    elif unwrapped and not traffic.nbytes(traffic.of_purpose("own")) >= evidence.facts.trained_bytes / 2:
        seen += " The model that the loop calls has no wrapper, and no collective carries its gradients."
        fix = "call the wrapped model in the loop, and not its .module or the model from before wrapping."
    else:
        fix = (
            "make every rank start from the same weights and apply the same update: the same learning rate, clipping "
            "and skipped steps, and no optimizer step on gradients from no_sync."
        )
    yield Finding("drift", "The replicas have drifted apart", seen, 0.0, fix, spoils_training=True)


def _batches(evidence: Evidence) -> Iterator[Outcome]:
    ranks, batches = len(evidence.ranks), evidence.run.tables.steps["batch_hash"].reshape(evidence.work.shape)
    seen = np.asarray(batches.all(1))  # a recording looks at the batches of traced steps, and at each epoch's first
    if evidence.run.world_size > 1 and (ranks == 1 or not seen.any()):
        yield Unchecked(("identical_data",), "No batches of two ranks were compared.")
    if len(np.unique(batches[seen, 0])) <= 1:  # one batch over and over is a benchmark, and no mistake
        return
    if ranks > 1 and (batches[seen] == batches[seen, :1]).all():
        yield Finding(
            "identical_data",
            "All ranks are fed the same data",
            f"Their batches are equal in all {seen.sum():,} steps compared, so {ranks} ranks learn what one would.",
            evidence.step_ms * (ranks - 1) / ranks,
            f"{spelled(evidence.observed, 'sampler')}.",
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
