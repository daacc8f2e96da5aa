"""What fits on a cluster, and what is fastest there."""

import textwrap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

lazy import pandas as pd

from dplab import checks
from dplab.config.workload import Workload
from dplab.costs.gpus import Gpu, as_gpu, needed_bytes
from dplab.costs.link import Link
from dplab.costs.presets import as_link
from dplab.search.code import wrapping_code
from dplab.search.frameworks import in_trainers_words, trainer_can
from dplab.search.planner import Candidate, Planner
from dplab.simulation.simulator import LARGEST_WORLD
from dplab.timeline.timeline import Timeline
from dplab.training.blocks import structure_of
from dplab.units import format_bytes, format_columns, format_ms, format_number, plural
lazy from dplab.view.plan import show_plan

_FITTING_SHOWN, _OTHERS_SHOWN = 6, 3
_COLUMNS = ("strategy", "shard_size", "autocast", "param_dtype", "reduce_dtype", "gradient_dtype",
            "activation_checkpointing", "batch_size", "accumulate", "no_sync")  # fmt: skip


class Plan:
    """Predictions for each candidate. As a cell's value it shows their chart, with sliders."""

    def __init__(self, planner: Planner, world_size: int, link: Link | None, global_batch_size: int) -> None:
        self.planner, self.world_size, self.link, self.global_batch_size = planner, world_size, link, global_batch_size
        self.candidates = planner.candidates(world_size, link, global_batch_size)

    @cached_property
    def table(self) -> pd.DataFrame:
        """Those that fit, the fastest first; then the others, the smallest first."""

        def row(own: Candidate) -> dict[str, Any]:
            numbers = {
                name: getattr(own, name) for name in ("step_ms", "samples_per_s", "tokens_per_s", "mfu", "peak_bytes")
            }
            settings = vars(self.planner.settings_of(own.settings, self.link))
            rest = {"needed_bytes": needed_bytes(own.peak_bytes), "changes_numerics": own.changes_numerics}
            return {"fits": not own.why_not, **numbers, **rest, "why_not": own.why_not} | {
                n: settings[n] for n in _COLUMNS
            }

        return pd.DataFrame(map(row, self.candidates), [own.label for own in self.candidates]).rename_axis("predicted")

    @property
    def settings(self) -> dict[str, Any]:
        """The fastest that fits, as keyword arguments for `Lab.run`."""
        if (first := self.candidates[0]).why_not:
            raise ValueError(
                f"Nothing fits: the smallest, {first.label}, {first.why_not}. Use more GPUs or shorter inputs."
            )
        return dict(first.settings)

    @cached_property
    def best(self) -> Timeline:
        return self.planner.predictor.timeline(self.planner.settings_of(self.settings, self.link), self.world_size)

    def code(self) -> str:
        """Source that defines `wrap(model)` for the fastest that fits, and needs no dplab; and Trainer's arguments."""
        settings = self.planner.settings_of(self.settings, self.link)
        structure = structure_of(self.planner.predictor.basis.profiler.module, settings.blocks)
        return wrapping_code(settings, structure) + "\n\n" + "".join(f"# {line}\n" for line in self._for_trainer())

    def _for_trainer(self) -> Iterator[str]:
        for own in self.candidates:
            if not own.why_not and trainer_can(settings := self.planner.settings_of(own.settings, self.link)):
                yield "Hugging Face's Trainer wraps the model itself. The fastest that it can run takes"
                yield f"{format_ms(own.step_ms)} a step: {own.label}."
                yield from in_trainers_words(settings, world_size=self.world_size)
                return
        yield "Hugging Face's Trainer can run none of those that fit."

    @property
    def title(self) -> str:
        name = self.planner.predictor.facts.workload
        return f"{name} on {self.world_size:,} × {self.planner.gpu.name}, global batch {self.global_batch_size:,}"

    @property
    def source(self) -> str:
        over = f", over {self.link}" * (self.world_size > 1)
        return f"predicted from shapes, to within about {self.planner.predictor.facts.uncertainty:.0%}{over}"

    @property
    def unit(self) -> str:
        """Of its throughput."""
        return "tokens" if self.candidates[0].tokens_per_s > 0 else "samples"

    def rows(self) -> list[tuple[str, ...]]:
        """The best that fit, and the nearest that do not, as text under a row of headings."""
        fitting, others = (
            [own for own in self.candidates if bool(own.why_not) == refused] for refused in (False, True)
        )
        exact = [own for own in fitting if not own.changes_numerics][:1]
        shown = [*fitting[:_FITTING_SHOWN], *(own for own in exact if own not in fitting[:_FITTING_SHOWN])]
        rows = [
            (
                own.label + " *" * own.changes_numerics,
                format_ms(own.step_ms),
                format_number(getattr(own, f"{self.unit}_per_s")),
                f"{own.mfu:.0%}",
                format_bytes(own.peak_bytes),
                format_bytes(needed_bytes(own.peak_bytes)),
                f"no: {own.why_not}" if own.why_not else "yes",
            )
            for own in (*shown, *others[:_OTHERS_SHOWN])
        ]
        return [("settings", "step", f"{self.unit}/s", "MFU", "peak", "needed", "fits"), *rows]

    @property
    def footnote(self) -> str:
        fitting = sum(not own.why_not for own in self.candidates)
        marked = " * changes the numerics." * any(own.changes_numerics for own in self.candidates)
        return (
            f"{fitting:,} of {plural(len(self.candidates), 'candidate')} fit; .table or --json has them all.{marked} "
            "Needed is the peak with the allocator and the CUDA context. MFU is of each precision's own top speed. "
            '"bf16 weights" is mixed precision: they are kept as loaded, and used in bf16.'
        )

    def __repr__(self) -> str:
        return "\n".join(
            [self.title, self.source, "", *format_columns(self.rows(), gap=2), "", textwrap.fill(self.footnote, 120)]
        )

    def _ipython_display_(self) -> None:
        show_plan(self)


def plan(
    workload: Workload | str,
    *,
    gpu: Gpu | str,
    world_size: int,
    global_batch_size: int,
    link: Link | str | None = None,
    **fixed: Any,
) -> Plan:
    """Search strategy, shard size, precision, checkpointing, micro-batch and accumulation, but for `fixed` settings."""
    ranks = checks.whole_number("world_size", world_size, least=1, most=LARGEST_WORLD)
    batch = checks.whole_number("global_batch_size", global_batch_size, least=1)
    if link is None and ranks > 1:
        raise ValueError(
            f"{ranks:,} ranks need a link: a preset such as 'nvlink-h100', or one of two levels for nodes."
        )
    return Plan(Planner(workload, as_gpu(gpu), fixed), ranks, None if link is None else as_link(link), batch)
