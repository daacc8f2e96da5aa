"""Several runs side by side."""

import math
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import Any

lazy import pandas as pd

from dplab import checks
from dplab.timeline.naming import told_apart
from dplab.timeline.throughput.pace import RECURRING, common_unit, pace_of
from dplab.timeline.throughput.verdict import DEFAULT_THRESHOLD, NO_VERDICT, Side, Verdict, judge
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, format_ms, format_number, plural
lazy from dplab.view.cells import show_comparison
lazy from dplab.view.comparison_report import write_comparison


class Comparison:
    """Each run against the first. As a cell's value it shows their table, and their Gantt charts on one axis.

    threshold: the extra time for the same work that is tolerated, in percent.
    names:     what the verdicts call the runs. By default their own names, or else their labels.
    """

    def __init__(
        self,
        *runs: Timeline,
        threshold: float = DEFAULT_THRESHOLD,
        names: Sequence[str] | None = None,
        allow_different_models: bool = False,
    ) -> None:
        if not runs or not all(isinstance(run, Timeline) for run in runs):
            raise TypeError("Pass one or more Timelines, as in Comparison(a, b) or Comparison(*runs).")
        if names is not None and (isinstance(names, str) or not len(names) == len(set(names)) == len(runs)):
            raise ValueError(f"names={names!r} does not tell {plural(len(runs), 'run')} apart; pass one for each.")
        self.runs = runs
        self.threshold = checks.amount("threshold", threshold, "percent", zero=True)
        self.allow_different_models = allow_different_models
        self._names, self._paces = names, [pace_of(run) for run in runs]

    def __iter__(self) -> Iterator[Timeline]:
        return iter(self.runs)

    @property
    def names(self) -> list[str]:
        return list(self._names or (run.name for run in self.runs))

    @property
    def labels(self) -> list[str]:
        """Each run's settings, and whatever else tells the runs apart."""
        parts = [
            [run.facts.workload for run in self.runs],
            [plural(run.world_size, "rank") for run in self.runs],
            [str(run.settings.link or "real link") for run in self.runs],
        ]
        settings = [run.settings.describe() for run in self.runs]
        return told_apart(settings, *parts, names=self.names)

    @property
    def sides(self) -> list[Side]:
        names = self.names
        if not all(names) or len(set(names)) < len(names):
            names = [f"“{label}”" for label in self.labels]
        return list(map(Side, names, self.runs, self._paces, strict=True))

    @property
    def verdicts(self) -> list[Verdict]:
        """Of each later run against the first."""
        first, *later = self.sides
        return [judge(first, own, self.threshold, allow_different_models=self.allow_different_models) for own in later]

    @property
    def figures(self) -> list[dict[str, Any]]:
        """Each run's own columns of `table`, without pandas."""
        unit = common_unit(*self._paces)
        return [
            {name: run.medians[name] for name in ("step_ms", "exposed_ms", "sent_bytes")}
            | {"memory_bytes": max((own.total for own in run.facts.memory), default=math.nan), "source": run.source}
            | {"peak_bytes": run.medians["peak_bytes"], "steps": len(pace.numbers)}
            | {"wall_step_ms": float(pace.wall_ms.mean()), "throughput": pace.per_s(unit), "unit": unit}
            for run, pace in zip(self.runs, self._paces, strict=True)
        ]

    @property
    def table(self) -> pd.DataFrame:
        """Bytes sent in a step, and memory, are those of the rank that has most. `change` is in throughput."""
        against = [
            dict(zip(("change", "change_low", "change_high"), own.throughput, strict=True)) | {"verdict": own.outcome}
            for own in self.verdicts
        ]
        first = dict.fromkeys(("change", "change_low", "change_high"), math.nan) | {"verdict": "baseline"}
        rows = [own | change for own, change in zip(self.figures, [first, *against], strict=True)]
        return pd.DataFrame(rows, index=self.labels)

    def readable(self) -> dict[str, list[str]]:
        """Each figure's title, and its text for every run."""
        figures = self.figures

        def column(name: str, write: Callable[[float], str]) -> list[str]:
            return ["unknown" if math.isnan(own[name]) else write(own[name]) for own in figures]

        texts = {
            "throughput": column("throughput", lambda rate: f"{format_number(rate)} {figures[0]['unit']}/s"),
            "mean step": column("wall_step_ms", format_ms),
            "median step": column("step_ms", format_ms),
            "exposed comm": column("exposed_ms", format_ms),
            "sent by a rank": column("sent_bytes", format_bytes),
            "memory of a rank": column("memory_bytes", format_bytes),
            "peak memory": column("peak_bytes", format_bytes),
            "steps after warm-up": column("steps", "{:,}".format),
        }
        for kind in RECURRING:
            lengths = [pace.paused_ms[kind][pace.paused_ms[kind] > 0] for pace in self._paces]
            if any(map(len, lengths)):
                texts[f"{kind}s"] = [
                    f"{len(own):,} × {format_ms(own.mean())}" if len(own) else "none seen" for own in lengths
                ]
        return texts

    def printed_table(self) -> pd.DataFrame:
        """What fits a notebook's width."""
        texts = {
            name: own for name, own in self.readable().items() if name not in ("peak memory", "steps after warm-up")
        }
        if texts["mean step"] == texts["median step"]:
            del texts["median step"]
        return pd.DataFrame(texts | {"source": [run.source for run in self.runs]}, index=self.labels)

    def sentences(self) -> list[str]:
        """The verdicts in words. Where there is none, the caveats of one would only distract."""
        return [own.sentence if own.outcome == NO_VERDICT else str(own) for own in self.verdicts]

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write the verdicts, figures, charts and findings as one page that needs no network."""
        write_comparison(self, path)

    def __repr__(self) -> str:
        return "\n".join([self.printed_table().to_string(), *self.sentences()])

    def _ipython_display_(self) -> None:
        show_comparison(self)
