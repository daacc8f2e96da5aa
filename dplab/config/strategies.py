"""The ways of doing data parallelism, and the settings that each can honour."""

from typing import Literal, NamedTuple

SIZING = frozenset({"bucket_cap_mb", "bucket_cap_mb_list"})
DDP_OPTIONS = SIZING | {"gradient_as_bucket_view", "find_unused_parameters", "static_graph", "forward_sync_buffers"}


class StrategySpec(NamedTuple):
    """All that the rest of dplab knows of a strategy."""

    home: str  # "module.Class" in dplab.training.strategies
    schedule: str  # likewise, relative to dplab.simulation.schedules
    own_settings: frozenset[str] = frozenset()
    stage: int = 0  # of ZeRO: from 1 the optimizer's state is sharded, from 2 the gradients, at 3 the weights
    sharder: Literal["fsdp", "deepspeed", None] = None  # the library that cuts its tensors into slices
    has_server: bool = False  # rank 0 takes in all gradients, and steps alone
    # Buckets fill as gradients arrive, or in the reverse of their definition, or as DDP's own do.
    bucket_order: Literal["arrival", "reverse", "ddp"] = "arrival"
    hybrid: bool = False  # it shards within groups of ranks, and replicates across them
    settling_steps: int = 1

    @property
    def sees_whole_gradients(self) -> bool:
        return not (self.sharder or self.has_server)

    @property
    def lacking(self) -> frozenset[str]:
        """The settings that only other strategies have."""
        return _PARTICULAR - self.own_settings


def deepspeed_bucket(elements: int) -> int:
    """DeepSpeed's default is 5e8 elements, which it allocates whatever the model's size."""
    return min(elements // 4 + 1, 50_000_000)


_NO_SYNC = frozenset({"no_sync"})
_DTYPES = frozenset({"param_dtype", "reduce_dtype"})
_DDP = StrategySpec("ddp.TorchDDP", ".ddp.Ddp", DDP_OPTIONS | _NO_SYNC | {"split_embeddings"}, bucket_order="ddp")
_FSDP = StrategySpec("fsdp.Fsdp", ".fsdp.Fsdp", _NO_SYNC | _DTYPES, stage=3, sharder="fsdp")
_IN_GROUPS = _FSDP._replace(own_settings=_FSDP.own_settings | {"shard_size"})


def _deepspeed(stage: int) -> StrategySpec:
    spec = StrategySpec("deepspeed_zero.DeepSpeedZero", f".deepspeed.Stage{stage}", _DTYPES, stage, "deepspeed")
    return spec._replace(settling_steps=1 + (stage == 3))


STRATEGIES = {
    "ddp": _DDP._replace(own_settings=_DDP.own_settings | {"gradient_dtype", "powersgd_rank", "compile"}),
    "naive": StrategySpec("naive.Naive", ".replicated.Naive", _NO_SYNC),
    "bucketed": StrategySpec(
        "bucketed.Bucketed", ".replicated.Bucketed", SIZING | _NO_SYNC | {"all_reduce"}, bucket_order="reverse"
    ),
    "parameter-server": StrategySpec(
        "parameter_server.ParameterServer", ".parameter_server.ParameterServer", has_server=True
    ),
    "horovod-style": StrategySpec("horovod_style.HorovodStyle", ".replicated.HorovodStyle", SIZING),
    "zero1": _DDP._replace(home="zero1.Zero1", schedule=".ddp.Zero1", stage=1),
    "zero2": _IN_GROUPS._replace(stage=2),
    "zero3": _FSDP,
    "fsdp": _FSDP,
    "hsdp": _IN_GROUPS._replace(hybrid=True),
    **{f"deepspeed-{stage}": _deepspeed(stage) for stage in (1, 2, 3)},
}
_PARTICULAR = frozenset().union(*(spec.own_settings for spec in STRATEGIES.values()))
