"""What happened in a run, or would."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from dplab.config.settings import Settings
from dplab.costs.link import Link, bus_factor
from dplab.io import runfile
from dplab.io.atomic import check_writable
from dplab.io.chrome_trace import write_trace
from dplab.timeline import account, metrics
from dplab.timeline.memory import PARTS
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.remarks import remarks
from dplab.timeline.tables import COLLECTIVES, DTYPES, EVENTS, KINDS, PURPOSES, Tables, is_kind
from dplab.units import format_ms, plural
lazy from dplab.view.cells import mime_bundle
lazy from dplab.view.charts.gantt import static_figure
lazy from dplab.view.report import write_html

_STALL = 1.5  # times the median step
_STALLS_MATTER = 0.1  # of the median step
WARM_UP_STEPS = 3
_FEWEST_UNTRACED = 5
_NOTICEABLY_LONGER = 0.02


class Timeline:
    """The spans of some steps on every rank, on one clock. As a cell's value it shows its Gantt chart."""

    def __init__(self, facts: RunMetadata, tables: Tables, files: Iterable[Path] = ()) -> None:
        self.facts = facts
        self.tables = tables
        self.files = tuple(file.absolute() for file in files)
        """The recording or traces that it was read from, which hold more than any export of it."""
        self.basis: Timeline | None = None
        """Of a prediction, the run that it was made from. It is not saved."""
        self.name = ""
        """What tells it from a run with the same settings. `load` sets it to the path."""
        self.workload: Any = None
        """Of a run of the lab, for predictions that need its shapes. It is not saved."""
        self.simulated_from: Any = None
        """What the simulator has taken from it, or made it from."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"workload": None, "simulated_from": None}  # they hold the user's functions

    @property
    def settings(self) -> Settings:
        return self.facts.settings

    @property
    def world_size(self) -> int:
        return self.facts.hardware.world_size

    @property
    def source(self) -> str:
        return self.facts.source

    @property
    def label(self) -> str:
        if (wrapper := self.facts.observed.wrapper) not in ("", "DDP"):
            return f"{self.facts.workload}: {self.settings.describe(wrapper)}"
        unknown = self.facts.origin == "imported" and not self.facts.knows_each_gradient  # how the job was set up
        return self.facts.workload if unknown else f"{self.facts.workload}: {self.settings.describe()}"

    @property
    def title(self) -> str:
        return self.label + (f" ({plural(len(self.facts.buckets), 'bucket')})" if self.facts.buckets else "")

    @cached_property
    def notes(self) -> list[str]:
        """What a reader should know about these numbers and these buckets."""
        return [*self.facts.all_notes, *remarks(self.facts, self.tables.only(self.typical_step))]

    @cached_property
    def spans(self) -> pd.DataFrame:
        """One row for each phase, wait and collective. `bucket` is -1 where a span belongs to none."""
        spans = self.tables.spans
        text = {
            "kind": np.array(KINDS, object)[spans["kind"]],
            "name": np.array(self.tables.names, object)[spans["name"]],
            "dtype": np.array([own or None for own in DTYPES], object)[spans["dtype"]],
            "purpose": np.array([own or None for own in PURPOSES], object)[spans["purpose"]],
        }
        text["site"] = np.array([None, *self.tables.names], object)[spans["site"]]
        groups = np.fromiter([*self.tables.group_ranks(self.world_size), None], object)
        text["group"] = groups[np.where(is_kind(spans, "queued", *COLLECTIVES), spans["group"].astype(np.intp), -1)]
        text["purpose"][spans["bucket"] >= 0] = "gradients"  # of which traces, predictions and format 1 say no more
        return pd.DataFrame({name: text.get(name, spans[name]) for name in spans.dtype.names or ()})

    @cached_property
    def steps(self) -> pd.DataFrame:
        """One row for each rank in each step: its times, loss, samples and peak memory."""
        stored = {name: self.tables.steps[name] for name in self.tables.steps.dtype.names or ()}
        return pd.DataFrame(stored | self.per_rank_step)

    @cached_property
    def memory(self) -> pd.DataFrame:
        """Bytes that each rank holds, by what they are for."""
        ranks = self.facts.memory
        return pd.DataFrame({part: [getattr(own, part) for own in ranks] for part in (*PARTS, "total")}).rename_axis(
            "rank"
        )

    @cached_property
    def buckets(self) -> pd.DataFrame:
        """The gradient buckets in launch order."""
        members = [[self.facts.parameters[index] for index in bucket] for bucket in self.facts.buckets]
        columns = {
            "nbytes": self.facts.bucket_bytes(),
            "dtype": [bucket[0].dtype for bucket in members],
            "parameters": [[parameter.name for parameter in bucket] for bucket in members],
            "aliases": [{p.name: list(p.aliases) for p in bucket if p.aliases} for bucket in members],
        }
        return pd.DataFrame(columns).rename_axis("bucket")

    @cached_property
    def events(self) -> pd.DataFrame:
        """What happened within the phases of a recording or trace, summed for each step."""
        events = self.tables.events
        listed = {"kind": EVENTS, "phase": KINDS, "name": self.tables.names}
        text = {column: np.array(values, object)[events[column]] for column, values in listed.items()}
        return pd.DataFrame({name: text.get(name, events[name]) for name in events.dtype.names or ()})

    @property
    def losses(self) -> list[float]:
        """Each step's loss, averaged over ranks and micro-batches."""
        return [float(loss) for loss in self.per_step["loss"]]

    @cached_property
    def per_rank_step(self) -> dict[str, metrics.Floats]:
        # In pieces that stay in the cache, which also bounds the memory that a long recording needs.
        pieces = [
            metrics.per_rank_step(piece, self.facts) | metrics.counts(piece, self.facts)
            for piece in self.tables.pieces()
        ]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    @cached_property
    def per_step(self) -> dict[str, metrics.Floats]:
        return metrics.per_step(self.tables.steps, self.per_rank_step, self.world_size)

    @cached_property
    def ranks(self) -> list[int]:
        """Those that the tables hold: of a trace or a large prediction, not all."""
        return self.tables.steps["rank"][: len(self.tables.steps) // len(self.step_numbers)].tolist()

    @cached_property
    def lateness_ms(self) -> metrics.Floats:
        """[step, rank]: how much longer than the median rank each worked."""
        return metrics.lateness(self.per_rank_step, len(self.ranks))

    def breakdown(self) -> dict[str, float]:
        """Where a step's ms go. All but `stalls` and `pauses` add up to the median step."""
        unusual = self.stalls | self.paused
        rows = self.nearest_traced if unusual.all() else self.nearest_traced[~unusual]
        added = {"stalls": self._stalls_add_ms, "pauses": self._pauses_add_ms}
        rows = rows if unusual[rows].all() else rows[~unusual[rows]]
        return metrics.breakdown(self.per_step, rows, self.medians["step_ms"]) | added

    @cached_property
    def step_ms(self) -> metrics.Floats:
        """Each step's length without evaluation, checkpoints and setup, as the mean over ranks.

        After a pause it is the shortest rank's, since the others may have waited for one that paused longer.
        """
        steps = self.tables.steps
        own = (steps["end_ms"] - steps["start_ms"] - metrics.paused_ms(self.tables)).reshape(len(self.paused), -1)
        return np.where(self.paused, own.min(1), own.mean(1))

    @cached_property
    def wall_ms(self) -> metrics.Floats:
        """Each step's length with all that came since the step before, as the mean over ranks."""
        return self._mean_over_ranks(self.tables.steps["end_ms"] - self.tables.steps["start_ms"])

    def spent_ms(self, *kinds: str) -> metrics.Floats:
        """[step, rank]: the length of its spans of those kinds."""
        total = metrics.intervals_of(self.tables, *kinds).total(len(self.tables.steps))
        return total.reshape(len(self.step_numbers), -1)

    @cached_property
    def start_up_ms(self) -> float:
        """`dplab record` begins at the first optimizer. What follows until the first batch is not yet training."""
        if not (self.facts.observed.before_ms and "start-up" in self.tables.names):
            return 0.0
        spans = self.tables.spans[self.tables.spans["name"] == self.tables.names.index("start-up")]
        return float((spans["end_ms"] - spans["start_ms"]).sum()) / len(self.ranks)

    def _mean_over_ranks(self, rows: metrics.Floats) -> metrics.Floats:
        return rows.reshape(len(self.step_numbers), -1).mean(1)

    @cached_property
    def traced(self) -> NDArray[np.bool_]:
        """For each step, whether all its collectives were timed."""
        return np.asarray(self.tables.steps["traced"].reshape(len(self.step_numbers), -1).all(1))

    @cached_property
    def nearest_traced(self) -> metrics.Indices:
        """For each step, the row of the traced step that stands in for it. Early ones would else count too much."""
        rows, traced = np.arange(len(self.traced)), np.flatnonzero(self.traced)
        return traced[np.searchsorted((traced[1:] + traced[:-1]) / 2, rows)] if len(traced) else rows

    @cached_property
    def untraced_ms(self) -> metrics.Floats:
        """The lengths of steps that tracing did not touch. Empty where there are too few to go by."""
        own = self.step_ms[~self.traced]
        return np.array(self.facts.untraced_step_ms or (own if len(own) >= _FEWEST_UNTRACED else ()), np.float64)

    @property
    def timed_ms(self) -> metrics.Floats:
        """The steps that the step time is the median of: untraced ones, if there are any."""
        return self.untraced_ms if len(self.untraced_ms) else self.step_ms

    def tracing_note(self, step: int) -> str:
        """What a reader of that step's chart should know about its length."""
        row = self.step_numbers.index(step)
        if not self.traced[row]:
            return "not traced: its phases include the waits for collectives that are not drawn"
        excess = self.step_ms[row] / self.medians["step_ms"] - 1 if len(self.untraced_ms) else 0.0
        untraced = format_ms(self.medians["step_ms"])
        return f"traced, and {excess:.0%} longer than the untraced median of {untraced}" * bool(
            excess > _NOTICEABLY_LONGER
        )

    @cached_property
    def medians(self) -> dict[str, float]:
        """The numbers of `summary`, without pandas."""
        numbers = {
            name: float(np.median(own[self.nearest_traced] if name in metrics.need_tracing(self.facts) else own))
            for name, own in self.per_step.items()
            if name != "loss" or self.has_loss
        }
        step_ms = float(np.median(self.timed_ms))
        for rate in ("samples_per_s", "tokens_per_s"):
            numbers[rate] *= numbers["step_ms"] / step_ms
        mean_step_ms = float(
            np.mean(self.facts.untraced_step_ms or self.wall_ms - self.start_up_ms / len(self.wall_ms))
        )
        peak_bytes = float(self.per_step["peak_bytes"].max())
        mfu = self.facts.ms_at_peak / step_ms or np.nan
        return numbers | {"step_ms": step_ms, "mean_step_ms": mean_step_ms, "peak_bytes": peak_bytes, "mfu": mfu}

    @cached_property
    def has_loss(self) -> bool:
        """Whether the loss was seen. Only then does a NaN mean that it was NaN."""
        return self.facts.has_loss or not np.isnan(self.tables.steps["loss"]).all()  # older files do not say

    def summary(self) -> pd.Series[float]:
        """Per step: the mean over ranks, then the median over steps, but the largest `peak_bytes`.

        What is unknown is NaN. Its name says where the numbers come from.
        """
        return pd.Series(self.medians, name=self.source)

    @cached_property
    def step_numbers(self) -> list[int]:
        return [int(step) for step in np.unique(self.tables.steps["step"])]

    @cached_property
    def typical_step(self) -> int:
        """The traced step of median length, which charts show unless asked for another."""
        provisional = np.isin(self.step_numbers, self.tables.spans["step"][self.tables.provisional()])
        rows = self.nearest_traced
        for unusual in (provisional, self.paused):
            rows = rows if unusual[rows].all() else rows[~unusual[rows]]
        return self.step_numbers[rows[np.argsort(self.step_ms[rows], kind="stable")[(len(rows) - 1) // 2]]]

    @cached_property
    def usual_ms(self) -> metrics.Floats:
        """For each step, the median of its own kind: a traced step is no stall for being longer than the others."""
        usual = np.full(len(self.step_ms), np.median(self.step_ms))
        if len(self.untraced_ms) and len(edges := np.flatnonzero(np.diff(self.traced))):
            # Early steps are all traced, and may be slow for another reason. So neighbours must show it too.
            untraced_ms = np.median(self.untraced_ms)
            beside_ms = np.median(np.diff(self.step_ms)[edges] * np.where(self.traced[edges], -1, 1))
            usual[self.traced] = min(np.median(self.step_ms[self.traced]), untraced_ms + beside_ms)
        return usual

    @cached_property
    def stalls(self) -> NDArray[np.bool_]:
        """For each step, whether it took far longer than the median, and not for a pause or for being a first one."""
        return (self.step_ms > _STALL * self.usual_ms) & self.settled & ~self.paused

    @cached_property
    def settled(self) -> NDArray[np.bool_]:
        """For each step, whether it comes after the first, which compile, tune kernels and build buckets."""
        return np.array(self.step_numbers) >= WARM_UP_STEPS

    @cached_property
    def paused(self) -> NDArray[np.bool_]:
        """For each step, whether some rank evaluated or saved in it."""
        return np.asarray(self.spent_ms("evaluation", "checkpoint").any(1))

    @property
    def _pauses_add_ms(self) -> float:
        return float(self.spent_ms("evaluation", "checkpoint").max(1).mean())

    @cached_property
    def stall_ms(self) -> float:
        """What stalls add to the mean step, if they recur and matter. Medians hide it."""
        added = self._stalls_add_ms
        return added if self.stalls.sum() > 1 and added >= _STALLS_MATTER * np.median(self.step_ms) else 0.0

    @property
    def _stalls_add_ms(self) -> float:
        return float((self.step_ms - self.usual_ms)[self.stalls].sum()) / len(self.step_ms)

    def balanced_link(self) -> Link:
        """The link on which sending the gradients would take as long as computing them: where buckets matter most."""
        nbytes = self.facts.trained_bytes * bus_factor("all_reduce", max(self.world_size, 2))
        if not self.traced.any():
            raise ValueError("No step of this run was traced, so backward cannot be told from its all-reduces.")
        backward_ms = self.medians["backward_ms"] / self.settings.accumulate
        return Link(gbps=float(f"{nbytes * 8e-6 / backward_ms:.2g}"), latency_us=50)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the run to one file, for `dplab.load`. An earlier file is replaced whole or not at all."""
        runfile.save(self.facts, self.tables, check_writable(path, self.files))

    def to_trace(self, path: str | PathLike[str]) -> None:
        """Write a JSON trace that Perfetto opens."""
        write_trace(self.facts, self.tables, self.check_export(path))

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write the chart, summary and buckets as one page that needs no network."""
        write_html(self, self.check_export(path))

    def check_export(self, path: str | PathLike[str]) -> Path:
        """No export replaces a run, nor the files that this one came from."""
        target = check_writable(path, self.files)
        if target.is_file() and target.stat().st_size and runfile.is_run_file(target):
            raise ValueError(f"{path} holds a run, which would be lost; write to another file.")
        return target

    @property
    def headline(self) -> str:
        numbers, count = self.medians, len(self.step_numbers)
        seen = f"{format_ms(numbers['comm_ms'])}, {format_overlap(numbers)}" if self.traced.any() else "not seen"
        alone = self.world_size == 1 and not numbers["comm_ms"]
        what = f"Median of {count:,} steps" if count > 1 else "Step"
        stalls = f" Stalls add {format_ms(self.stall_ms)} a step." if self.stall_ms else ""
        return f"{what}: {format_ms(numbers['step_ms'])}{f', communication {seen}' * (not alone)}.{stalls}"

    @property
    def account(self) -> str:
        """Of a recording, where all of its time went, and what it got done. Of an estimate, its rate and its memory."""
        if (course := self.facts.memory_over_time) and self.facts.uncertainty:
            return account.of_estimate(self, course)
        return account.of_recording(self) if self.facts.is_recording else ""

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, self.headline, self.account, *self.notes]))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return mime_bundle(static_figure([self]), self)


def format_overlap(numbers: Mapping[str, float]) -> str:
    return f"exposed {format_ms(numbers['exposed_ms'])}, overlap {numbers['overlap']:.0%}"
