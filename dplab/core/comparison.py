"""Several runs side by side."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dplab.core.timeline import Timeline
from dplab.core.units import format_bytes, format_ms

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """As a cell's value it shows the runs' Gantt charts on one axis, and their table."""

    def __init__(self, *runs: Timeline) -> None:
        if not runs or not all(isinstance(run, Timeline) for run in runs):
            raise TypeError("Pass one or more Timelines, as in Comparison(a, b) or Comparison(*runs).")
        self.runs = runs

    def __iter__(self) -> Iterator[Timeline]:
        return iter(self.runs)

    @property
    def table(self) -> "pd.DataFrame":
        """Bytes sent in a step, and memory, are those of the rank that has most."""
        import pandas as pd

        rows = [
            {name: run.medians[name] for name in ("step_ms", "exposed_ms", "sent_bytes")}
            | {"memory_bytes": max((own.total for own in run.facts.memory), default=None), "source": run.source}
            for run in self.runs
        ]
        return pd.DataFrame(rows, index=[run.settings.describe() for run in self.runs])

    def printed_table(self) -> "pd.DataFrame":
        formats = {
            "step_ms": format_ms,
            "exposed_ms": format_ms,
            "sent_bytes": format_bytes,
            "memory_bytes": format_bytes,
        }
        table = self.table
        printed = table.assign(**{name: table[name].map(write, na_action="ignore") for name, write in formats.items()})
        return printed.fillna("").set_axis(["step", "exposed", "sent by a rank", "memory of a rank", "source"], axis=1)

    def __repr__(self) -> str:
        return self.printed_table().to_string()

    def _ipython_display_(self) -> None:
        from dplab.view.report import show_comparison

        show_comparison(self)
