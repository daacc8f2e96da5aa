"""find_unused_parameters where every parameter is used."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence, Finding


def check(evidence: Evidence) -> Iterator[Finding]:
    facts = evidence.facts
    # Only sampled steps show which parameters were used, and a trace has none.
    sampled = facts.gradient_shares and facts.origin == "measured"
    if not facts.settings.find_unused_parameters or facts.has_unused_parameters or not sampled:
        return
    yield Finding(
        "find_unused_parameters",
        "find_unused_parameters looks needless",
        "Every parameter had a gradient in the sampled steps. It costs an all-reduce, which is counted here, "
        "a walk of the graph in each forward, and DDP's reordering of its buckets.",
        evidence.exposed_ms(evidence.unused_maps),
        "leave it out, unless some batches skip parts of the model.",
    )
