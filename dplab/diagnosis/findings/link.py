"""Transfer that stays exposed after every other cause."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding
from dplab.units import format_bytes, format_ms, format_number


def check(evidence: Evidence) -> Iterator[Finding]:
    medians, world_size = evidence.medians, evidence.facts.hardware.world_size
    cost_ms = evidence.exposed_ms(np.ones(len(evidence.collectives), bool)) - evidence.explained_ms
    if world_size == 1 or not evidence.matters(cost_ms, 0.25):
        return
    text = (
        f"Transfer takes {format_ms(medians['transfer_ms'])}, against {format_ms(medians['backward_ms'])} of backward"
    )
    if (sent := medians["sent_bytes"]) > 0:
        text += f": {format_bytes(sent)} at {format_number(sent * 8e-6 / medians['transfer_ms'])} Gb/s"
    title = "The link is too slow for this much compute"
    if len(evidence.ranks) < world_size and evidence.facts.origin != "predicted":
        title = "The link is too slow, or a rank that is missing here is late"
    yield Finding(
        "slow_link",
        title,
        f"{text}.",
        cost_ms,
        "compute more for each all-reduce (a larger batch, or accumulation under no_sync), send gradients in bf16, "
        "or check that the job uses the fastest network.",
    )
