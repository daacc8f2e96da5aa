"""Judging the machine by what was measured."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_high

from dplab.costs.gpus import gpu_called
from dplab.costs.link import Link, bus_factor
from dplab.doctor.report import Check, named
from dplab.doctor.topology import Connection, Place
from dplab.timeline.metadata import Hardware
from dplab.units import GIB, format_bytes, format_number

_OF_PEERS = {"cuda": 0.85, "cpu": 0.65}  # healthy GPUs differ by about 5%, and shared cores by far more
_OF_DATA_SHEET = 0.45
_OF_TOPOLOGY, _OF_LIKE_PAIRS = 0.25, 0.5
_PAIRS_NAMED = 4
_SLOW_DEVICE = {
    "cuda": "see `nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE,PIDS` for throttling, a power limit or another "
    "process, and check that it is no MIG slice. Else leave that GPU out: every step waits for it.",
    "cpu": "see `top` for another process on its cores, and give all ranks as many cores. Every step waits for it.",
}
_SLOW_LINK = {
    "NVLink": "see `nvidia-smi nvlink --status` for links that are down, and unset NCCL_P2P_DISABLE.",
    "PCIe": "see `nvidia-smi --query-gpu=pcie.link.width.current --format=csv` for a narrow slot, and turn off ACS.",
    "InfiniBand": "see `ibstat` for the ports' rates, check NCCL_IB_HCA, and load nvidia-peermem for GPUDirect.",
    "loopback": "see `tc qdisc show dev lo` for a rate limit, and `top` for other work on the cores, which gloo needs.",
}
_SLOW_NETWORK = (
    "name the fast interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, and test it with iperf3. "
    "If it is meant to be this slow, name it with --link."
)


def device_speed(name: str, values: Sequence[float], hardware: Hardware) -> Check:
    """`name` is matmul or memory."""
    gpu, unit = gpu_called(hardware.device_name), "TFLOP/s" if name == "matmul" else "GB/s"
    typical, nominal = median_high(values), gpu and (gpu.tflops if name == "matmul" else gpu.bandwidth_gbs)
    least = max(typical * _OF_PEERS[hardware.device], (nominal or 0) * _OF_DATA_SHEET)
    sheet = f"The data sheet has {format_number(nominal)}." if nominal else "There is no data sheet to compare with."
    if slow := [rank for rank, own in enumerate(values) if own < least]:
        found = ", ".join(format_number(values[rank]) for rank in slow)
        evidence = (
            f"Slow: {named(slow)}, at {found} {unit}, where the typical rank has {format_number(typical)}. {sheet}"
        )
        return Check(name, "failed", evidence, _SLOW_DEVICE[hardware.device], slow)
    return Check(name, "passed", f"{_span(values)} {unit}. {sheet}")


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(format_number, (min(values), max(values)))))


def _remedy(connection: Connection) -> str:
    return _SLOW_LINK.get(connection.name.split()[0], _SLOW_NETWORK)


def pair_bandwidth(gbps: Mapping[tuple[int, int], float], connections: Mapping[tuple[int, int], Connection]) -> Check:
    alike = defaultdict(list)
    for pair, own in gbps.items():
        alike[connections[pair]].append(own)

    def least(pair: tuple[int, int]) -> float:
        return max(connections[pair].gbps * _OF_TOPOLOGY, median_high(alike[connections[pair]]) * _OF_LIKE_PAIRS)

    def usual(own: Connection) -> str:
        return f"{own.name}, {f'which should give {format_number(own.gbps)}' if own.gbps else 'whose rate is unknown'}"

    if not (slow := sorted((pair for pair in gbps if gbps[pair] < least(pair)), key=gbps.__getitem__)):
        evidence = "; ".join(f"{_span(values)} Gb/s over {usual(own)}" for own, values in alike.items())
        return Check("pairs", "passed" if len(gbps) > 1 or next(iter(alike)).gbps else "not checked", f"{evidence}.")
    listed = "; ".join(
        f"ranks {pair[0]} and {pair[1]}, {format_number(gbps[pair])} Gb/s over {usual(connections[pair])}"
        for pair in slow[:_PAIRS_NAMED]
    )
    more = f"; and {len(slow) - _PAIRS_NAMED} more" * (len(slow) > _PAIRS_NAMED)
    ranks = set.intersection(*map(set, slow)) or {rank for pair in slow for rank in pair}
    return Check("pairs", "failed", f"Slow link: {listed}{more}.", _remedy(connections[slow[0]]), sorted(ranks))


def all_reduce_bandwidth(link: Link, slowest: Connection, expected: Link | None) -> Check:
    """At the largest size that was measured. `expected` overrides the topology."""
    nbytes, ms = link.curve[-1]
    on_bus = nbytes * bus_factor("all_reduce", link.curve_ranks) * 8e-6
    should, name = (on_bus / expected.all_reduce_ms(nbytes, link.curve_ranks), expected) if expected else slowest[::-1]
    text = f"{format_number(on_bus / ms)} Gb/s of bus bandwidth at {format_bytes(nbytes)}"
    if not should:
        return Check("all_reduce", "not checked", f"{text}, but the rate of {name} is unknown.", "pass it as --link.")
    text += f", where {name} should give {format_number(should)}."
    if on_bus / ms < float(should) * _OF_TOPOLOGY:
        return Check("all_reduce", "failed", f"Slow link: {text}", _remedy(slowest))
    return Check("all_reduce", "passed", text)


def transport(used: set[str], connections: Sequence[Connection], backend: str) -> Check:
    if backend != "nccl" or not used:
        reason = "NCCL's log names none." if backend == "nccl" else f"The ranks use {backend}, and not NCCL."
        return Check("transport", "not checked", reason)
    text, kinds = f"NCCL sends by {', '.join(sorted(used))}", {own.name.split()[0] for own in connections}
    if "NET/Socket" in used and "Ethernet" not in kinds:
        remedy = "unset NCCL_IB_DISABLE, NCCL_P2P_DISABLE and NCCL_SHM_DISABLE; give a container /dev/infiniband."
        return Check("transport", "failed", f"{text}: it has fallen back to TCP sockets.", remedy)
    if "NVLink" in kinds and "P2P" not in used:
        return Check("transport", "failed", f"{text}, and not over NVLink.", _SLOW_LINK["NVLink"])
    return Check("transport", "passed", f"{text}.")


def shared_memory(places: Sequence[Place], hardware: Hardware) -> Check:
    text = f"/dev/shm has {format_bytes(min(own.shm_bytes for own in places))} free"
    if not (small := [rank for rank, own in enumerate(places) if own.shm_bytes < GIB]):
        return Check("shared_memory", "passed", f"{text}.")
    needed = hardware.backend == "nccl" and hardware.world_size > 1
    text += f", which is too little for {'NCCL and ' * needed}a DataLoader's workers."
    remedy = "start the container with --shm-size=8g or --ipc=host, or mount a larger /dev/shm."
    return Check("shared_memory", "failed" if needed else "warning", text, remedy, small)
