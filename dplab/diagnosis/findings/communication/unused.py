"""find_unused_parameters where every parameter is used."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.diagnosis.options import spelled


def check(evidence: Evidence) -> Iterator[Outcome]:
    facts = evidence.facts
    if facts.origin == "imported" and not facts.settings.spec.sharder and evidence.run.world_size > 1:
        yield evidence.needs_recording("find_unused_parameters")
    if not facts.settings.find_unused_parameters or facts.has_unused_parameters or facts.origin != "measured":
        return
    if not facts.gradient_shares:
        yield Unchecked(("find_unused_parameters",), "No step's gradients were sampled, as with several models.")
        return
    cost_ms = evidence.traffic.exposed_ms(evidence.traffic.unused_maps)
    yield Finding(
        "find_unused_parameters",
        "find_unused_parameters looks needless",
        "Every parameter had a gradient in the sampled steps. The cost given is that of its all-reduce. It also "
        "searches the graph in each forward, and keeps DDP from reordering its buckets.",
        cost_ms,
        f"{spelled(evidence.observed, 'find_unused')}, unless some batches skip parts of the model.",
    )
