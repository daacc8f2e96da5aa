"""Much time that no check has a cause for."""

from collections.abc import Iterator

from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.units import format_ms

_SHARE = 0.2
_ON_TRAFFIC = ("buffer_broadcast", "sync_batch_norm", "extra_collectives", "tail_tensor", "buckets_too_small",
               "buckets_too_large", "slow_link", "degraded_link")  # fmt: skip


def check(evidence: Evidence) -> Iterator[Outcome]:
    if not evidence.traffic.is_seen:
        yield Unchecked(_ON_TRAFFIC, "No step was traced, so backward and communication were not checked.")
        return
    parts = evidence.run.breakdown()
    other_ms, wait_ms = parts["other"], parts["peer wait"]
    lost_ms = other_ms + wait_ms + parts["exposed transfer"]
    if evidence.found or (
        not evidence.matters(lost_ms, 1.5 * _SHARE) and not evidence.matters(other_ms + wait_ms, _SHARE)
    ):
        return
    seen = {
        "outside all spans": other_ms,
        "waiting for other ranks": wait_ms,
        "in exposed transfer": parts["exposed transfer"],
    }
    words = [f"{format_ms(ms)} {where}" for where, ms in seen.items() if evidence.matters(ms, 0.02)]
    yield Finding(
        "unexplained",
        "Much of the step is not compute, and no one cause was found",
        f"It spends {', '.join(words)}.",
        lost_ms,
        "look at the chart of a step, or record more steps with --trace-every 1 (trace_every=1).",
    )
