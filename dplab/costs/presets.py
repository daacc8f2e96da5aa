"""Named links, each with its source."""

import os
from os import PathLike
from typing import Any

from dplab import checks
from dplab.costs.link import Link

_SIZES = (2**10, 2**18, 2**20, 2**22, 2**24, 2**26, 2**30)


def _published(name: str, ranks: int, microseconds: tuple[float, ...], source: str, **more: Any) -> Link:
    curve = tuple((size, us / 1e3) for size, us in zip(_SIZES, microseconds, strict=True))
    return Link.from_curve(curve, ranks, name=name, source=f"all_reduce_perf on {source}", **more)


def _nominal(name: str, gbps: float, latency_us: float) -> Link:
    source = "the nominal line rate for each rank, and an assumed latency"
    return Link(gbps=gbps, latency_us=latency_us, algorithm="best", name=name, source=source)


PRESETS = {
    "nvlink-h100": _published(
        "NVLink (H100)",
        8,
        (16.4, 20.3, 28.6, 55.4, 124, 327, 4250),
        "8 H100s, from aws-samples/awsome-distributed-training; the other collectives from xxrjun/nccl-tests-cluster",
        other_curves=(
            ("all_gather", ((2**25, 0.123), (2**28, 0.721), (2**30, 2.72), (2**33, 20.9))),
            ("reduce_scatter", ((2**25, 0.112), (2**28, 0.720), (2**30, 2.74), (2**33, 20.8))),
        ),
    ),
    "nvlink-a100": _published(
        "NVLink (A100)", 8, (36.1, 47.5, 74.8, 112, 226, 585, 8160), "8 A100s, from microsoft/superbenchmark"
    ),
    "infiniband-400g": _nominal("400 Gb InfiniBand", 400, 5),
    "infiniband-200g": _nominal("200 Gb InfiniBand", 200, 5),
    "pcie": _nominal("PCIe 4.0 x16", 252, 5),
    "ethernet-100g": _nominal("100 Gb Ethernet", 100, 20),
    "ethernet-25g": _nominal("25 Gb Ethernet", 25, 25),
    "ethernet-10g": _nominal("10 Gb Ethernet", 10, 30),
    "ethernet-1g": _nominal("1 Gb Ethernet", 1, 60),
}


def _is_path(text: str) -> bool:
    return "/" in text or text.endswith(".json") or os.path.isfile(text)  # noqa: PTH113  any text may come


def as_link(link: object) -> Link:
    if isinstance(link, Link):
        return link
    if isinstance(link, PathLike) or (isinstance(link, str) and link not in PRESETS and _is_path(link)):
        return Link.load(link)
    if not isinstance(link, str):
        raise TypeError(
            f"link={link!r} is not a link; pass dplab.Link(gbps=...), a preset's name or a saved one's path."
        )
    return PRESETS[checks.one_of("link", link, PRESETS)]
