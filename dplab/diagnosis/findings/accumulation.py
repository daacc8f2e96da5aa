"""Gradients that are averaged after every micro-batch, and not once."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence, Finding


def check(evidence: Evidence) -> Iterator[Finding]:
    rounds = evidence.settings.grad_syncs_per_step
    if rounds == 1 or evidence.facts.hardware.world_size == 1:
        return
    needless = (rounds - 1) / rounds
    exposed_ms = evidence.exposed_ms(evidence.collectives["bucket"] >= 0) * needless
    if evidence.settings.spec.stage >= 2:
        fix = "call model.set_requires_gradient_sync(False) for all but the last, if the whole gradients fit."
    else:
        fix = "put forward and backward of all but the last micro-batch inside `with model.no_sync():`."
    yield Finding(
        "no_sync",
        "Gradients accumulate without no_sync",
        f"A step all-reduces them {rounds} times, where once would do.",
        exposed_ms + evidence.medians["copy_out_ms"] * needless,
        fix,
        explains_ms=exposed_ms,
    )
