"""Transfer that stays exposed after every other cause, and a link that is slower than it should be."""

from collections.abc import Iterator

import numpy as np

from dplab.costs.link import Link, bus_factor
from dplab.costs.presets import PRESETS
from dplab.diagnosis.evidence import Evidence
from dplab.diagnosis.finding import Finding, Outcome, Unchecked
from dplab.diagnosis.options import spelled
from dplab.timeline.tables import DTYPES, KINDS, UNKNOWN_GROUP, is_kind
from dplab.units import format_bytes, format_ms, format_number

_WITH_NVLINK = {
    "A100-SXM": "nvlink-a100",
    "H100 80GB HBM3": "nvlink-h100",
    "H100-SXM": "nvlink-h100",
    "H200": "nvlink-h100",
}
_LARGE_BYTES = 2**20  # smaller ones show the latency
_FAR_SLOWER = 3.0


def ways_to_send_less(evidence: Evidence) -> str:
    """Only those that the job does not use yet."""
    traffic, observed, settings = evidence.traffic, evidence.observed, evidence.settings
    halved = np.isin(
        traffic.collectives["dtype"][traffic.gradients], [DTYPES.index("float16"), DTYPES.index("bfloat16")]
    )
    compresses = settings.gradient_dtype or settings.powersgd_rank or "powersgd" in observed.comm_hook.lower()
    ways = f"{spelled(observed, 'accumulate')}, which enlarges the batch and so changes what is learnt"
    if traffic.gradients.any() and not (halved.any() or compresses):
        hook = "FP16" if evidence.facts.hardware.backend == "gloo" else "BF16"  # DDP refuses Accelerate's bf16 on gloo
        ways = f"{spelled(observed, 'bf16_gradients', hook)}, which rounds the gradients; or {ways}"
    return ways


def _expected(evidence: Evidence) -> Link | None:
    hardware = evidence.facts.hardware
    one_host = len(hardware.hosts) == hardware.world_size and len(set(hardware.hosts)) == 1
    known = (
        PRESETS[link]
        for name, link in _WITH_NVLINK.items()
        if name in hardware.device_name and "NVL" not in hardware.device_name
    )
    return evidence.expected_link or (next(known, None) if one_host and hardware.backend == "nccl" else None)


def _against(evidence: Evidence, link: Link) -> tuple[float, float]:
    """Of the large collectives, how many times longer they take than on that link, and their bus bandwidth in Gb/s."""
    traffic, own = evidence.traffic, evidence.traffic.collectives
    large = (own["nbytes"] >= _LARGE_BYTES) & is_kind(own, "all_reduce", "all_gather", "reduce_scatter")
    sizes = np.array([len(ranks) for ranks in traffic.tables.group_ranks(evidence.run.world_size)])[own["group"]]
    expected, on_bus = np.zeros(len(own)), np.zeros(len(own))
    for kind, size in {(int(kind), int(size)) for kind, size in zip(own["kind"][large], sizes[large], strict=True)}:
        alike = large & (own["kind"] == kind) & (sizes == size)
        expected[alike] = link.times_ms(KINDS[kind], own["nbytes"][alike], size)
        on_bus[alike] = own["nbytes"][alike] * bus_factor(KINDS[kind], size)
    took_ms = traffic.transfer_ms(large)
    if not (took_ms and (should_ms := traffic.total(expected))):
        return np.nan, np.nan
    return took_ms / should_ms, traffic.total(on_bus) * 8e-6 / took_ms


def check(evidence: Evidence) -> Iterator[Outcome]:
    medians, traffic, world_size = evidence.medians, evidence.traffic, evidence.run.world_size
    cost_ms = traffic.exposed_ms(np.ones(len(traffic.collectives), bool)) - evidence.explained_ms
    if world_size == 1 or not traffic.is_seen:
        return
    partial = len(evidence.ranks) < world_size and evidence.facts.origin != "predicted"
    partial |= any(own.name == UNKNOWN_GROUP for own in traffic.tables.groups)  # its ranks cannot be matched
    link = None if partial else _expected(evidence)
    slower, gbps = _against(evidence, link) if link else (np.nan, np.nan)
    if np.isnan(slower) and evidence.matters(medians["exposed_transfer_ms"], 0.05) and not evidence.settings.link:
        need = (
            "all ranks' files"
            if partial
            else "collectives of 1 MiB or more"
            if link
            else "the expected link, as link= or --link"
        )
        yield Unchecked(("degraded_link",), f"It needs {need}.")
    if slower >= _FAR_SLOWER:
        # A faster link also shortens what the other findings explain.
        gain_ms = min(medians["exposed_transfer_ms"], medians["transfer_ms"] * (1 - 1 / slower))
        if evidence.matters(gain_ms, 0.05):
            yield Finding(
                "degraded_link",
                "The link is far slower than it should be",
                f"Large collectives reach {format_number(gbps)} Gb/s, "
                f"and take {slower:.1f} times as long as on {link}.",
                gain_ms,
                "run with NCCL_DEBUG=INFO and look for NET/Socket or SHM, where NET/IB or P2P is expected; check "
                "NCCL_SOCKET_IFNAME, NCCL_IB_DISABLE and NCCL_P2P_DISABLE.",
            )
            return
    if not evidence.matters(cost_ms, 0.2):
        return
    text = (
        f"Transfer takes {format_ms(medians['transfer_ms'])}, against {format_ms(medians['backward_ms'])} of backward"
    )
    if (sent := medians["sent_bytes"]) > 0:
        text += f": {format_bytes(sent)} at {format_number(sent * 8e-6 / medians['transfer_ms'])} Gb/s"
    yield Finding(
        "slow_link",
        "The link is too slow, or a rank that is missing here is late"
        if partial
        else "The link is too slow for this much compute",
        f"{text}.",
        cost_ms,
        f"check that the job uses the fastest network; or {ways_to_send_less(evidence)}.",
    )
