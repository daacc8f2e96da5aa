"""Where each rank is, and what its connections should give."""

import os
import re
import shutil
import socket
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

# Gb/s each way. An NVLink's is that of the V100 to the H100; a PCIe lane's is by generation.
_NVLINK_GBPS = 200.0
_LANE_GBPS = {1: 2.0, 2: 4.0, 3: 7.9, 4: 15.8, 5: 31.5, 6: 60.5}
_THROUGH_THE_CPU = ("PHB", "NODE", "SYS")
_GLOO_GBPS = 10.0  # it copies through TCP on the host's cores, also over loopback


class Place(NamedTuple):
    host: str
    shm_bytes: int  # that are free
    ethernet_gbps: float = 0.0  # here and below, 0 is unknown
    infiniband_gbps: tuple[float, ...] = ()  # of each active port
    gpu: int = -1  # as nvidia-smi counts them
    pcie_gbps: float = 0.0
    paths: tuple[str, ...] = ()  # to each GPU of the host, as `nvidia-smi topo -m` names them


class Connection(NamedTuple):
    name: str
    gbps: float


def _nvidia_smi(*arguments: str) -> str:
    """Empty where it is missing or fails, as on AMD's GPUs."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=15).stdout
    except OSError, subprocess.TimeoutExpired:
        return ""


def own_place(gpu_uuid: str | None) -> Place:
    ports = [own for own in Path("/sys/class/infiniband").glob("*/ports/*") if "ACTIVE" in (own / "state").read_text()]
    rates = tuple(float((own / "rate").read_text().split()[0]) for own in ports)
    place = Place(socket.gethostname(), shutil.disk_usage("/dev/shm").free, _ethernet_gbps(), rates)
    if not gpu_uuid:
        return place
    listed = _nvidia_smi("--query-gpu=uuid,index,pcie.link.gen.max,pcie.link.width.max", "--format=csv,noheader")
    if not (found := re.search(rf"{gpu_uuid}, (\d+), (\d+), (\d+)", listed)):
        return place
    gpu, generation, lanes = map(int, found.groups())
    row = re.search(rf"(?m)^GPU{gpu}\s+((?:(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS)\s*)+)", _nvidia_smi("topo", "-m"))
    paths = tuple(row[1].split()) if row else ()
    return place._replace(gpu=gpu, pcie_gbps=_LANE_GBPS.get(generation, 0.0) * lanes, paths=paths)


def _ethernet_gbps() -> float:
    """Of the fastest interface that is up. A virtual one's rate is made up, so it counts only if there is no other."""
    rates = {name: own.speed / 1e3 for name, own in psutil.net_if_stats().items() if own.isup and own.speed}
    physical = [rate for name, rate in rates.items() if Path("/sys/class/net", name, "device").exists()]
    return max(physical or rates.values(), default=0.0)


def connection(one: Place, other: Place, backend: str) -> Connection:
    if one.host != other.host:
        if backend == "nccl" and one.infiniband_gbps and other.infiniband_gbps:
            return Connection("InfiniBand", min(max(one.infiniband_gbps), max(other.infiniband_gbps)))
        gbps = min(one.ethernet_gbps, other.ethernet_gbps)
        return Connection("Ethernet", gbps if backend == "nccl" else min(gbps, _GLOO_GBPS))
    if backend != "nccl":
        return Connection("loopback", _GLOO_GBPS)
    path = one.paths[other.gpu] if 0 <= other.gpu < len(one.paths) else "X"
    if path.startswith("NV"):
        return Connection(f"NVLink ({path})", int(path[2:]) * _NVLINK_GBPS)
    gbps = min(one.pcie_gbps, other.pcie_gbps) / (1 + (path in _THROUGH_THE_CPU))
    return Connection("an unknown path", 0.0) if path == "X" else Connection(f"PCIe ({path})", gbps)


def slowest_for_all(places: Sequence[Place], connections: Iterable[Connection]) -> Connection:
    """An all-reduce uses a port for each of a host's ranks at once."""
    ranks = Counter(own.host for own in places)
    ports = min(sum(sorted(own.infiniband_gbps)[-ranks[own.host] :]) for own in places)
    return min(
        (own._replace(gbps=ports) if own.name == "InfiniBand" else own for own in connections), key=lambda own: own.gbps
    )


def turns(places: Sequence[Place]) -> list[list[tuple[int, int]]]:
    """The pairs to measure: all within a host, and like ranks of neighbouring hosts. A turn's share no host."""
    by_host = defaultdict(list)
    for rank, place in enumerate(places):
        by_host[place.host].append(rank)
    found = defaultdict(list)
    for ranks in by_host.values():
        for number, pair in enumerate(combinations(ranks, 2)):
            found["within", number, 0].append(pair)
    for position, hosts in enumerate(pairwise(by_host.values())):
        for number, pair in enumerate(zip(*hosts, strict=False)):
            found["between", number, position % 2].append(pair)
    return list(found.values())


def nccl_transports() -> set[str]:
    """Those that this process's log names, such as P2P, SHM, NET/IB and NET/Socket."""
    log = Path(os.environ.get("NCCL_DEBUG_FILE", "").replace("%p", str(os.getpid())))
    return set(re.findall(r" via (P2P|SHM|NET/\w+)", log.read_text(errors="replace"))) if log.is_file() else set()
