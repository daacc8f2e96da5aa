"""Several runs side by side."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dplab.timeline.naming import told_apart
from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, format_ms, plural

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """As a cell's value it shows the runs' table, and their Gantt charts on one axis."""

    def __init__(self, *runs: Timeline) -> None:
        if not runs or not all(isinstance(run, Timeline) for run in runs):
            raise TypeError("Pass one or more Timelines, as in Comparison(a, b) or Comparison(*runs).")
        self.runs = runs

    def __iter__(self) -> Iterator[Timeline]:
        return iter(self.runs)

    @property
    def labels(self) -> list[str]:
        """Each run's settings, and whatever else tells the runs apart."""
        parts = [
            [run.facts.workload for run in self.runs],
            [plural(run.world_size, "rank") for run in self.runs],
            [str(run.settings.link or "real link") for run in self.runs],
        ]
        settings = [run.settings.describe() for run in self.runs]
        return told_apart(settings, *parts, names=[run.name for run in self.runs])

    @property
    def table(self) -> "pd.DataFrame":
        """Bytes sent in a step, and memory, are those of the rank that has most."""
        import pandas as pd

        rows = [
            {name: run.medians[name] for name in ("step_ms", "exposed_ms", "sent_bytes")}
            | {"memory_bytes": max((own.total for own in run.facts.memory), default=None), "source": run.source}
            for run in self.runs
        ]
        return pd.DataFrame(rows, index=self.labels)

    def printed_table(self) -> "pd.DataFrame":
        formats = {
            "step_ms": format_ms,
            "exposed_ms": format_ms,
            "sent_bytes": format_bytes,
            "memory_bytes": format_bytes,
        }
        table = self.table
        printed = table.assign(**{name: table[name].map(write, na_action="ignore") for name, write in formats.items()})
        return printed.fillna("unknown").set_axis(
            ["step", "exposed", "sent by a rank", "memory of a rank", "source"], axis=1
        )

    def __repr__(self) -> str:
        return self.printed_table().to_string()

    def _ipython_display_(self) -> None:
        from dplab.view.cells import show_comparison

        show_comparison(self)
