"""The candidates of a plan, each simulated for its time and its peak memory."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.costs.gpus import Gpu, needed_bytes
from dplab.costs.link import Link
from dplab.simulation.drawing import peak_place
from dplab.simulation.estimate import estimated_basis
from dplab.simulation.simulator import Predictor
from dplab.units import format_bytes

_SKIPPED_BELOW = 4  # a micro-batch is not tried if one so many times as large should fit too
_LOSSLESS = ("strategy", "shard_size", "gradient_as_bucket_view", "activation_checkpointing", "batch_size",
             "accumulate", "no_sync", "max_grad_norm", "blocks", "bucket_cap_mb")  # fmt: skip


class Candidate(NamedTuple):
    settings: dict[str, Any]  # for Lab.run
    label: str
    step_ms: float
    peak_bytes: float
    activation_bytes: float
    samples_per_s: float
    tokens_per_s: float
    mfu: float
    why_not: str  # empty if it fits
    changes_numerics: bool


class Planner:
    """It keeps the model's profiles, so that another cluster or batch needs little new work."""

    def __init__(self, workload: Workload | str, gpu: Gpu, fixed: dict[str, Any]) -> None:
        if "accumulate" in fixed:
            raise ValueError("plan chooses accumulate for the global batch; fix batch_size instead.")
        shaping = {
            name: fixed[name]
            for name in ("max_grad_norm", "compile", "powersgd_rank", "sync_batch_norm")
            if name in fixed
        }
        basis = estimated_basis(workload, gpu, given=shaping | {"batch_size": fixed.get("batch_size", 1)})
        self.gpu, self.fixed, self.predictor = gpu, fixed, Predictor(basis)
        self._is_fp32 = any(own.dtype == "float32" for own in (*basis.facts.frozen, *basis.facts.parameters))
        self._has_batch_norm = basis.profiler.has_batch_norm  # whose statistics are those of each forward
        self._found: dict[tuple[int, Link | None, int], list[Candidate]] = {}

    def candidates(self, world_size: int, link: Link | None, global_batch_size: int) -> list[Candidate]:
        """Those that fit, the fastest first; then the others, the smallest first."""
        if global_batch_size % world_size:
            raise ValueError(
                f"global_batch_size={global_batch_size:,} cannot be shared out among {world_size:,} ranks; "
                f"pass a multiple, such as {-(-global_batch_size // world_size) * world_size:,}."
            )
        if (key := (world_size, link, global_batch_size)) not in self._found:
            found: list[Candidate] = []
            too_large = None
            for design in self._designs(world_size, link):
                # What does not fit with more checkpointing will not with less.
                if (rest := design | {"activation_checkpointing": None}) != too_large:
                    found += (
                        own := list(self._by_micro_batch(design, world_size, link, global_batch_size // world_size))
                    )
                    too_large = rest if own and own[0].why_not else None
            if not found:
                raise ValueError(
                    f"batch_size={self.fixed['batch_size']} does not divide a rank's share of the global batch."
                )
            self._found[key] = sorted(found, key=lambda own: (own.peak_bytes * bool(own.why_not), own.step_ms))
        return self._found[key]

    def _layouts(self, world_size: int, link: Link | None) -> list[dict[str, Any]]:
        node = link.ranks_per_node if link and link.within else 1
        sizes = [node * 2**power for power in range(8)]
        layouts: list[dict[str, Any]] = [
            *({"strategy": name, "gradient_as_bucket_view": True} for name in ("ddp", "zero1")),
            *({"strategy": name} for name in ("zero2", "fsdp")),
            *[
                {"strategy": "hsdp", "shard_size": size}
                for size in sizes
                if 1 < size < world_size and not world_size % size
            ][:3],
        ]
        if wanted := self.fixed.get("strategy", "hsdp" * ("shard_size" in self.fixed)):
            return [own for own in layouts if own["strategy"] == wanted] or [{"strategy": wanted}]
        return layouts if world_size > 1 else layouts[:1]

    def _precisions(self, strategy: str) -> list[dict[str, Any]]:
        half = self.gpu.half
        if not self._is_fp32:
            return [{}]
        if "param_dtype" not in Settings(strategy=strategy).spec.own_settings:
            return [{}, {"autocast": half}, {"autocast": half, "gradient_dtype": half}]
        # fp16 would need a loss scale that all shards agree on.
        return [{}, *({"param_dtype": half, "reduce_dtype": own} for own in ("fp32", half) if half == "bf16")]

    def _designs(self, world_size: int, link: Link | None) -> list[dict[str, Any]]:
        has_blocks = "blocks" in self.fixed or any(block >= 0 for block in self.predictor.profile.forward.blocks)
        designs, refusals = [], []
        for layout in self._layouts(world_size, link):
            precisions = self._precisions(layout["strategy"])
            if self.fixed.keys() & {"autocast", "param_dtype"}:
                precisions = [{}]
            for precision, how in itertools.product(precisions, ("full", "selective", None) if has_blocks else [None]):
                design = layout | precision | {"activation_checkpointing": how} | self.fixed
                design = {name: value for name, value in design.items() if value is not None}
                try:
                    Settings().changed(**design)
                except ValueError as refusal:
                    refusals.append(refusal)
                else:
                    designs += [design] * (design not in designs and (world_size > 1 or "gradient_dtype" not in design))
        if not designs:
            raise refusals[0]
        return designs

    def _by_micro_batch(
        self, design: dict[str, Any], world_size: int, link: Link | None, batch: int
    ) -> Iterator[Candidate]:
        """From the smallest up to the first that does not fit."""
        powers = [2**power for power in range(batch.bit_length()) if not batch % 2**power]
        sizes = sorted({*powers, *(batch // own for own in powers)})
        room = 0.0  # for samples
        for size in [design["batch_size"]] if "batch_size" in design else sizes:
            if batch % size or size * _SKIPPED_BELOW <= min(room, batch):
                continue
            own = design | {"batch_size": size, "accumulate": batch // size}
            # Under no_sync FSDP holds whole gradients, so that is tried only where they may fit.
            may_sync = size < batch and Settings(**own).spec.sharder == "fsdp" and "no_sync" not in own
            candidate = self._simulated(own | {"no_sync": False} if may_sync else own, world_size, link)
            if (
                may_sync
                and needed_bytes(candidate.peak_bytes + self.predictor.profile.trained_bytes / 3) < self.gpu.nbytes
            ):
                quiet = self._simulated(own, world_size, link)
                candidate = candidate if quiet.why_not or quiet.step_ms > candidate.step_ms else quiet
            yield candidate
            if candidate.why_not:
                return
            spare = (self.gpu.nbytes - needed_bytes(candidate.peak_bytes)) / 2
            room = size * (1 + spare / max(candidate.activation_bytes, 1))

    def settings_of(self, chosen: dict[str, Any], link: Link | None) -> Settings:
        return Settings(steps=1, link=link, **chosen)

    def _simulated(self, chosen: dict[str, Any], world_size: int, link: Link | None) -> Candidate:
        settings = self.settings_of(chosen, link)
        schedule, rank, _, step_ms = self.predictor.simulate(settings, self.predictor.network(settings, world_size))
        profile, per_s, why_not = schedule.profile, settings.accumulate * world_size * 1e3 / step_ms, ""
        if (needed := needed_bytes(rank.peak)) > self.gpu.nbytes:
            held = rank.peak_at[3]
            owner = max(held, key=held.__getitem__)
            why_not = f"needs {format_bytes(needed)} of {format_bytes(self.gpu.nbytes)} in {peak_place(rank)}; "
            why_not += f"most is {owner}, {format_bytes(held[owner])}"
        return Candidate(
            chosen,
            settings.describe().replace(", default cap", "").replace(", bucket views", ""),
            step_ms,
            rank.peak,
            rank.at_phase["backward"]["activations"],
            profile.samples * per_s,
            profile.tokens * per_s or float("nan"),
            profile.ms_at_peak * settings.accumulate / step_ms,
            why_not,
            any(name not in _LOSSLESS and value != "fp32" for name, value in chosen.items())
            or (self._has_batch_norm and bool(settings.accumulate > 1 or settings.activation_checkpointing)),
        )
