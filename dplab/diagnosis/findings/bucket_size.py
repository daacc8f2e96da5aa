"""A cap that the simulator can clearly beat."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.search.bucket_search import layout_of, uniform_caps
from dplab.simulation.simulator import Predictor
from dplab.timeline.tables import is_kind

_COUNTLESS = 100
_LEAST_SHARE = 0.08  # of the step


def check(evidence: Evidence) -> Iterator[Finding]:
    predictor = evidence.predictor if evidence.facts.knows_each_gradient else None
    yield from _predicted(evidence, predictor) if predictor else _counted(evidence)


def _counted(evidence: Evidence) -> Iterator[Finding]:
    """Without the gradients' sizes, only a great many all-reduces give small buckets away."""
    all_reduces = is_kind(evidence.collectives, "all_reduce")
    count = evidence.count_per_step(all_reduces)
    if (
        count >= _COUNTLESS
        and not evidence.explained_ms
        and evidence.matters(cost_ms := evidence.exposed_ms(all_reduces), _LEAST_SHARE)
    ):
        yield Finding(
            "buckets_too_small",
            "The buckets are too small",
            f"A step has {count:,} all-reduces. The cost is their exposed time, of which larger ones save a part.",
            cost_ms,
            "send gradients in buckets of several MiB, as DistributedDataParallel does by default.",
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
    tried = {cap: predictor.step_ms(own.changed(bucket_cap_mb=cap)) for cap in uniform_caps(predictor)}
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
        f"pass bucket_cap_mb={cap:g}; lab.tune confirms it by measurement.",
        explains_ms=gain_ms,
    )
