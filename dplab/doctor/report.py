"""The doctor's answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dplab.costs.link import Link
from dplab.units import plural

Verdict = Literal["passed", "warning", "failed", "not checked"]


class Check(NamedTuple):
    name: str  # stable, for programs
    verdict: Verdict
    evidence: str
    remedy: str = ""
    ranks: Sequence[int] = ()  # that it blames


def named(ranks: Sequence[int]) -> str:
    return f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {', '.join(map(str, ranks))}"


@dataclass
class Report:
    hardware: str = "ranks that did not start"
    checks: list[Check] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)  # each one's speeds
    pairs: list[dict[str, Any]] = field(default_factory=list)
    link: Link | None = None

    @property
    def is_healthy(self) -> bool:
        return all(check.verdict != "failed" for check in self.checks)

    @property
    def headline(self) -> str:
        failed, warned = ([own.name for own in self.checks if own.verdict == each] for each in ("failed", "warning"))
        if failed:
            return f"Not healthy: {', '.join(failed)} failed on {self.hardware}."
        warnings = f", with {plural(len(warned), 'warning')}" * bool(warned)
        return f"Healthy{warnings}: {self.hardware}."

    def as_dict(self) -> dict[str, Any]:
        checks = [own._asdict() for own in self.checks]
        return {"healthy": self.is_healthy, **vars(self), "checks": checks}

    def __str__(self) -> str:
        lines = []
        for own in self.checks:
            lines.append(
                f"{own.verdict.upper() if own.verdict == 'failed' else own.verdict:<13}{own.name:<15}{own.evidence}"
            )
            lines += [f"{'':<28}Remedy: {own.remedy}"] * bool(own.remedy)
        return "\n".join([*lines, "", self.headline])
