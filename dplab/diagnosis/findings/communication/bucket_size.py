"""A cap that the simulator can clearly beat."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.diagnosis.options import spelled
from dplab.search.bucket_search import layout_of, step_ms_by_cap
from dplab.simulation.simulator import Predictor
from dplab.timeline.tables import is_kind

_COUNTLESS = 100
_LEAST_SHARE = 0.08  # of the step


def check(evidence: Evidence) -> Iterator[Outcome]:
    traffic = evidence.traffic
    if any(finding.name == "compile_overlap" for finding in evidence.found):
        return
    if evidence.facts.knows_each_gradient and evidence.predictor:
        yield from _predicted(evidence, evidence.predictor)
        return
    if evidence.settings.can_change_buckets and evidence.matters(traffic.exposed_ms(traffic.gradients), _LEAST_SHARE):
        yield Unchecked(("buckets_too_large", "tail_tensor"), "Other buckets cannot be predicted from this run.")
    yield from _counted(evidence)


def _counted(evidence: Evidence) -> Iterator[Finding]:
    """Without the gradients' sizes, only a great many all-reduces give small buckets away."""
    all_reduces = is_kind(evidence.traffic.collectives, "all_reduce") & evidence.traffic.gradients
    count = evidence.traffic.count(all_reduces)
    if (
        count >= _COUNTLESS
        and not evidence.explained_ms
        and evidence.matters(cost_ms := evidence.traffic.exposed_ms(all_reduces), _LEAST_SHARE)
    ):
        yield Finding(
            "buckets_too_small",
            "The buckets are too small",
            f"A step has {count:,} all-reduces. The cost is their exposed time, of which larger ones save a part.",
            cost_ms,
            f"{spelled(evidence.observed, 'cap', 25)}.",
            explains_ms=cost_ms,
        )


def _predicted(evidence: Evidence, predictor: Predictor) -> Iterator[Finding]:
    if not evidence.matters(evidence.step_ms - predictor.floor_ms(), _LEAST_SHARE):
        return
    own = (
        evidence.settings.changed(no_sync=True)
        if evidence.settings.grad_syncs_per_step > 1 and not evidence.settings.static_graph
        else evidence.settings
    )
    tried = step_ms_by_cap(predictor, own)
    cap = min(tried, key=lambda cap: (round(tried[cap] / evidence.step_ms, 2), -cap))
    gain_ms = predictor.step_ms(own) - tried[cap]
    if not evidence.matters(gain_ms, _LEAST_SHARE):
        return
    count = len(evidence.facts.buckets)
    fewer = len(layout_of(predictor, own.changed(bucket_cap_mb=cap))) < count
    reason = (
        "each costs a launch and a round trip" if fewer else "the last of them leave too late to hide behind backward"
    )
    yield Finding(
        "buckets_too_small" if fewer else "buckets_too_large",
        f"The buckets are too {'small' if fewer else 'large'}",
        f"There {'is' if count == 1 else 'are'} {count:,}, and {reason}. The cost is predicted.",
        gain_ms,
        f"{spelled(evidence.observed, 'cap', f'{cap:g}')}, or let lab.tune measure the best.",
        explains_ms=gain_ms,
    )
