"""One tensor whose gradient comes last, and is too large to hide."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.search.bucket_search import unavoidable_tail
from dplab.units import format_bytes


def check(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.predictor or not (tail := unavoidable_tail(evidence.predictor)):
        return
    tensor, cost_ms = tail
    nbytes = evidence.facts.sent_bytes(tensor)
    if evidence.matters(cost_ms, 0.1) and nbytes >= sum(evidence.facts.bucket_bytes()) / 4:
        yield Finding(
            "tail_tensor",
            f"{tensor.title} is the tail",
            f"Its gradient ({format_bytes(nbytes)}) comes last, and no cap can split a tensor.",
            cost_ms,
            "send gradients in bf16, accumulate more micro-batches for each step, or freeze or shrink it.",
            explains_ms=cost_ms,
        )
