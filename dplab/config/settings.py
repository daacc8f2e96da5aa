"""How a workload is trained."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from dplab import checks
from dplab.config.strategies import DDP_OPTIONS, STRATEGIES, StrategySpec
from dplab.costs.link import Link
from dplab.costs.presets import as_link
from dplab.units import dtype_name, format_number

DEFAULT_CAPS_MB = (1, 25)
POWERSGD_START = 2  # torch's hook sends whole gradients in at least this many steps
_HALVES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_DTYPES = _HALVES | {"fp32": "fp32", "float32": "fp32"}
_RANKS_OF_A_NODE = 8
_LARGEST_CAP_MB = 2**40  # torch keeps the cap in bytes, in an int64


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How the ranks share the model and reduce its gradients."""

    strategy: str = "ddp"
    bucket_cap_mb: float | None = None
    bucket_cap_mb_list: tuple[float, ...] | None = None
    gradient_as_bucket_view: bool = False
    find_unused_parameters: bool = False
    static_graph: bool = False
    forward_sync_buffers: bool = True
    all_reduce: str = "backend"
    blocks: tuple[str, ...] | None = None
    shard_size: int | None = None
    sync_batch_norm: bool = False
    split_embeddings: bool = False


@dataclass(frozen=True, kw_only=True)
class Precision:
    """How values are computed and compressed."""

    autocast: str | None = None
    param_dtype: str | None = None
    reduce_dtype: str | None = None
    gradient_dtype: str | None = None
    powersgd_rank: int | None = None
    compile: str | None = None
    fused_optimizer: bool = False


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How samples make up an optimizer step."""

    batch_size: int | None = None
    activation_checkpointing: str | None = None
    accumulate: int = 1
    no_sync: bool = True
    max_grad_norm: float | None = None
    lr_scaling: str | None = None
    lr_warmup_steps: int = 0
    distributed_sampler: bool = True
    set_epoch: bool = True


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """How a run is measured."""

    steps: int = 10
    warmup: int | None = None
    seed: int = 0
    link: Link | None = None
    trace_every: int | None = None
    timeout_s: float = 600.0


class Compute(NamedTuple):
    """The settings that decide which operators a micro-batch runs."""

    batch_size: int | None
    autocast: str | None
    param_dtype: str | None
    activation_checkpointing: str | None
    blocks: tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True)
class Settings(Batching, Precision, Parallelism, Measurement):
    """The keyword arguments of `Lab.run`; docs/api.md describes each. Their names are part of the run file's format."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise TypeError(f"{field.name}={value!r} is not a switch; pass True or False.")
            if field.name in _CLEANERS and not (value is None and field.default is None):
                object.__setattr__(self, field.name, _CLEANERS[field.name](field.name, value))
        if self.bucket_cap_mb is not None and self.bucket_cap_mb_list is not None:
            raise ValueError("bucket_cap_mb_list would override bucket_cap_mb; pass only one of them.")
        self._check_against_strategy()
        if self.static_graph and self.accumulate > 1 and self.no_sync:
            raise ValueError(
                f"torch's static_graph fails under no_sync, which accumulate={self.accumulate} uses; "
                "pass static_graph=False, or no_sync=False to all-reduce after every micro-batch."
            )

    def _check_against_strategy(self) -> None:
        for name in sorted(self.spec.lacking):
            if (value := getattr(self, name)) != getattr(Settings, name):
                takers = ", ".join(other for other, spec in STRATEGIES.items() if name in spec.own_settings)
                raise ValueError(f"{self.strategy} cannot honour {name}={value!r}; leave it out, or use: {takers}.")
        if self.blocks and not (self.spec.sharder == "fsdp" or self.activation_checkpointing):
            raise ValueError(
                f"{self.strategy} cannot honour blocks={self.blocks!r}; they are for FSDP and checkpointing."
            )
        if self.param_dtype == "fp16" and self.spec.sharder == "deepspeed":
            raise ValueError("DeepSpeed's loss scaling is not set up here, which param_dtype='fp16' needs; use 'bf16'.")
        if self.autocast == "fp16" and not self.spec.sees_whole_gradients:  # else ranks differ on overflows
            raise ValueError(f"{self.strategy} has no loss scaling here, which autocast='fp16' needs; use 'bf16'.")
        if max(self.caps_mb) < self.smallest_cap_mb:
            raise ValueError("torch.compile cannot cut its graph for a cap below 1 MiB; pass a larger one.")
        if self.gradient_dtype and self.powersgd_rank:
            raise ValueError("DDP takes one communication hook; pass gradient_dtype or powersgd_rank, not both.")
        if self.powersgd_rank and (self.find_unused_parameters or self.static_graph):
            raise ValueError(
                "DDP's all-reduce of unused parameters would race with PowerSGD's; "
                "leave out powersgd_rank, or find_unused_parameters and static_graph."
            )
        if self.powersgd_rank and self.split_embeddings:
            raise ValueError("The all-reduce of split_embeddings' rows would race with PowerSGD's; leave one out.")
        if self.sync_batch_norm and (self.powersgd_rank or self.all_reduce != "backend"):
            raise ValueError(
                "sync_batch_norm's collectives would race with those of PowerSGD, the ring or the tree; leave one out."
            )

    @property
    def spec(self) -> StrategySpec:
        return STRATEGIES[self.strategy]

    def under(self, strategy: str) -> Settings:
        """For another strategy, without the settings that it does not have."""
        spec = Settings(strategy=strategy).spec
        lacking = spec.lacking.union(() if spec.sharder == "fsdp" or self.activation_checkpointing else ["blocks"])
        return replace(self, strategy=strategy, **{name: getattr(Settings, name) for name in lacking})

    @property
    def can_change_buckets(self) -> bool:
        return "bucket_cap_mb" in self.spec.own_settings

    @property
    def compute(self) -> Compute:
        return Compute(self.batch_size, self.autocast, self.param_dtype, self.activation_checkpointing, self.blocks)

    @property
    def half(self) -> str | None:
        """The 16-bit type that it computes in, if any."""
        return self.autocast or _HALVES.get(self.param_dtype or "")

    def shards(self, world_size: int) -> int:
        """The ranks that FSDP shards a model across. Under HSDP, by default those of a node."""
        if world_size == 1:
            return 1
        if self.shard_size and world_size % self.shard_size:
            raise ValueError(
                f"shard_size={self.shard_size} does not divide the {world_size:,} ranks; pass one that does."
            )
        node = self.link.ranks_per_node if self.link and self.link.within else _RANKS_OF_A_NODE
        return self.shard_size or (math.gcd(world_size, node) if self.spec.hybrid and world_size > node else world_size)

    @property
    def caps_mb(self) -> tuple[float, ...]:
        """For each bucket in turn; the last repeats."""
        return self.bucket_cap_mb_list or (DEFAULT_CAPS_MB if self.bucket_cap_mb is None else (self.bucket_cap_mb,))

    @property
    def smallest_cap_mb(self) -> float:
        return 1.0 if self.compile else 0.0

    def changed(self, **changes: Any) -> Settings:
        """A copy with users' keyword arguments applied. Either way of sizing buckets replaces the other."""
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise TypeError(checks.unknown("setting", name, names))
        if changes.keys() & {"bucket_cap_mb", "bucket_cap_mb_list"}:
            changes = {"bucket_cap_mb": None, "bucket_cap_mb_list": None} | changes
        return replace(self, **changes)

    @property
    def rebuilds_buckets(self) -> bool:
        return self.spec.bucket_order == "ddp" and (self.static_graph or not self.find_unused_parameters)

    @property
    def settling_steps(self) -> int:
        """The first steps, in which a strategy learns the order of the gradients and sends them differently."""
        return 2 if self.static_graph or self.powersgd_rank else self.spec.settling_steps

    @property
    def needs_tracing(self) -> bool:
        """The tracer is what holds collectives back on an emulated link, and puts a background thread's in order."""
        return bool(self.link or self.powersgd_rank or self.all_reduce != "backend")

    @property
    def warmup_steps(self) -> int:
        return self.settling_steps + 1 if self.warmup is None else self.warmup

    @property
    def grad_syncs_per_step(self) -> int:
        return 1 if self.no_sync else self.accumulate

    def ddp_kwargs(self) -> dict[str, Any]:
        """The arguments of DistributedDataParallel that differ from its defaults."""
        return {name: value for name, value in sorted(self.training_kwargs().items()) if name in DDP_OPTIONS}

    def training_kwargs(self) -> dict[str, Any]:
        """The settings that differ from their defaults, apart from how a run is measured."""
        names = [own.name for own in fields(self) if not hasattr(Measurement, own.name)]
        values = {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Settings, name)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def describe(self, strategy: str = "") -> str:
        """The settings that shape a step, for a chart's label. `strategy` is another name for its own."""
        if self.bucket_cap_mb_list:
            shown = ", ".join(format_number(cap) for cap in self.bucket_cap_mb_list[:5])
            caps = f"caps {shown}{', …' if len(self.bucket_cap_mb_list) > 5 else ''} MiB"
        elif self.bucket_cap_mb is None:
            caps = "default cap" * self.can_change_buckets
        else:
            caps = f"cap {format_number(self.bucket_cap_mb)} MiB"
        extras = {
            f"shards of {self.shard_size}": self.shard_size,
            f"batch {self.batch_size}": self.batch_size,
            f"accumulate {self.accumulate}": self.accumulate > 1,
            "without no_sync": self.accumulate > 1 and not self.no_sync,
            f"{self.autocast} autocast": self.autocast,
            f"{self.param_dtype} weights": self.param_dtype,
            f"{self.reduce_dtype} reduction": self.reduce_dtype,
            f"{self.activation_checkpointing} checkpointing": self.activation_checkpointing,
            f"{self.gradient_dtype} gradients": self.gradient_dtype,
            f"PowerSGD rank {self.powersgd_rank}": self.powersgd_rank,
            "compiled": self.compile,
            f"{self.all_reduce} all-reduce": self.all_reduce != "backend",
            "synchronised BatchNorm": self.sync_batch_norm,
            "clipped": self.max_grad_norm,
            "split embeddings": self.split_embeddings,
            "fused optimizer": self.fused_optimizer,
            "bucket views": self.gradient_as_bucket_view,
            "find unused": self.find_unused_parameters,
            "static graph": self.static_graph,
            "no buffer sync": not self.forward_sync_buffers,
        }
        return ", ".join(filter(None, [strategy or self.strategy, caps, *(text for text, on in extras.items() if on)]))


def _cap(name: str, value: object) -> float:
    cap = checks.amount(name, value, "MiB", zero=True)
    if cap > _LARGEST_CAP_MB:
        raise ValueError(f"{name}={value!r} overflows torch's limit; pass at most {_LARGEST_CAP_MB:,} MiB.")
    return cap


def _caps(name: str, value: object) -> tuple[float, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name}={value!r} is not a list; pass sizes in MiB, such as [1, 25].")
    if not (caps := tuple(_cap(f"{name}[{index}]", cap) for index, cap in enumerate(value))):
        raise ValueError(f"{name} is empty; pass sizes in MiB, such as [1, 25], or None.")
    return caps


def _half_precision(name: str, value: object) -> str:
    return _HALVES[checks.one_of(name, dtype_name(value), _HALVES)]


def _compiler(name: str, value: object) -> str | None:
    if isinstance(value, bool):
        return "inductor" if value else None
    return checks.one_of(f"{name} backend", value, ("inductor", "aot_eager", "eager"))


def _block_names(name: str, value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(block, str | type) for block in listed):
        raise TypeError(f"{name}={value!r} names no blocks; pass classes, class names or paths, as in ['GPT2Block'].")
    return tuple(block if isinstance(block, str) else block.__name__ for block in listed)


_CLEANERS: dict[str, Any] = {
    "steps": lambda name, value: checks.whole_number(name, value, least=1),
    "warmup": lambda name, value: checks.whole_number(name, value, least=0),
    "seed": lambda name, value: checks.whole_number(name, value, least=0),
    "strategy": lambda name, value: checks.one_of(name, value, STRATEGIES),
    "bucket_cap_mb": _cap,
    "bucket_cap_mb_list": _caps,
    "accumulate": lambda name, value: checks.whole_number(name, value, least=1),
    "max_grad_norm": lambda name, value: checks.amount(name, value, "gradient-norm units"),
    "autocast": _half_precision,
    "gradient_dtype": _half_precision,
    **dict.fromkeys(
        ("param_dtype", "reduce_dtype"), lambda name, value: _DTYPES[checks.one_of(name, dtype_name(value), _DTYPES)]
    ),
    **dict.fromkeys(("batch_size", "shard_size"), lambda name, value: checks.whole_number(name, value, least=1)),
    "activation_checkpointing": lambda name, value: checks.one_of(name, value, ("selective", "full")),
    "powersgd_rank": lambda name, value: checks.whole_number(name, value, least=1),
    "compile": _compiler,
    "all_reduce": lambda name, value: checks.one_of(name, value, ("backend", "ring", "tree")),
    "blocks": _block_names,
    "lr_scaling": lambda name, value: None if value == "none" else checks.one_of(name, value, ("linear", "sqrt")),
    "lr_warmup_steps": lambda name, value: checks.whole_number(name, value, least=0),
    "trace_every": lambda name, value: checks.whole_number(name, value, least=1),
    "link": lambda name, value: as_link(value),
    "timeout_s": lambda name, value: checks.amount(name, value, "seconds"),
}
