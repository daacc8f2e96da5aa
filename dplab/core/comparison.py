"""Several runs side by side."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dplab.core.timeline import Timeline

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

    def __repr__(self) -> str:
        return self.table.round(1).to_string()

    def _ipython_display_(self) -> None:
        from dplab.view.report import show_comparison

        show_comparison(self)
