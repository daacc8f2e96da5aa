"""Named links, each with its source."""

from dplab.core import checks
from dplab.core.link import Link


def _ethernet(gbps: int, latency_us: float) -> Link:
    source = "the nominal line rate; the latency is an assumption typical of TCP through one switch"
    return Link(gbps=gbps, latency_us=latency_us, name=f"{gbps} Gb Ethernet", source=source)


PRESETS = {
    "ethernet-100g": _ethernet(100, 20),
    "ethernet-25g": _ethernet(25, 25),
    "ethernet-10g": _ethernet(10, 30),
    "ethernet-1g": _ethernet(1, 60),
}


def as_link(link: object) -> Link:
    if isinstance(link, Link):
        return link
    if not isinstance(link, str):
        raise TypeError(f"link={link!r} is not a link; pass dplab.Link(gbps=...) or a preset's name.")
    return PRESETS[checks.one_of("link", link, PRESETS)]
