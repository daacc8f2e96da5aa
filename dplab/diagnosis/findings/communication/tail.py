"""One tensor whose gradient comes last, and is too large to hide."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding
from dplab.diagnosis.findings.communication.link import ways_to_send_less
from dplab.diagnosis.options import spelled
from dplab.search.bucket_search import unavoidable_tail, with_best_cap
from dplab.simulation.simulator import Predictor
from dplab.units import format_bytes, format_ms


def check(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.predictor or not (tail := unavoidable_tail(evidence.predictor)):
        return
    tensor, cost_ms = tail
    nbytes = evidence.facts.sent_bytes(tensor)
    cost_ms = min(cost_ms, evidence.traffic.exposed_ms(evidence.traffic.gradients) - evidence.explained_ms)
    if evidence.matters(cost_ms, 0.1) and nbytes >= sum(evidence.facts.bucket_bytes()) / 4:
        yield Finding(
            "tail_tensor",
            f"{tensor.title} is the tail",
            f"Its gradient ({format_bytes(nbytes)}) comes last, and no cap can split a tensor.",
            cost_ms,
            f"{_splitting(evidence, evidence.predictor)}{ways_to_send_less(evidence)}.",
            explains_ms=cost_ms,
        )


def _splitting(evidence: Evidence, predictor: Predictor) -> str:
    """It comes first where it pays, since it alone leaves the weights as they are."""
    own, observed = evidence.settings, evidence.observed
    if not predictor.profile.lookups:
        return ""
    # Searching for unused parameters keeps DDP from putting the head's gradient first.
    reorders = own.find_unused_parameters and not evidence.facts.has_unused_parameters
    own = own.changed(find_unused_parameters=False) if reorders else own
    whole, split = (with_best_cap(predictor, own.changed(split_embeddings=each)) for each in (False, True))
    saved_ms = predictor.step_ms(whole) - predictor.step_ms(split)
    if not evidence.matters(saved_ms, 0.03):
        return ""
    steps = ["call dplab.split_embeddings(model) before the model is wrapped"]
    steps += [spelled(observed, "find_unused")] * reorders
    if split.bucket_cap_mb not in (None, own.bucket_cap_mb):
        steps.append(spelled(observed, "cap", f"{split.bucket_cap_mb:g}"))
    return f"{', and '.join(steps)}: the weights stay the same, and it is predicted to save {format_ms(saved_ms)}; or "
