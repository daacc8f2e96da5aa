"""The ways of doing data parallelism, and the settings that each can honour."""

from typing import Literal, NamedTuple

SIZING = frozenset({"bucket_cap_mb", "bucket_cap_mb_list"})
DDP_OPTIONS = SIZING | {"gradient_as_bucket_view", "find_unused_parameters", "static_graph", "forward_sync_buffers"}


class StrategySpec(NamedTuple):
    """All that the rest of dplab knows of a strategy."""

    home: str  # "module.Class" in dplab.training.strategies
    own_settings: frozenset[str] = frozenset()
    stage: int = 0  # of ZeRO: from 1 the optimizer's state is sharded, from 2 the gradients, at 3 the weights
    sharder: Literal["fsdp", "deepspeed", None] = None  # the library that cuts its tensors into slices
    has_server: bool = False  # rank 0 takes in all gradients, and steps alone
    # Buckets fill as gradients arrive, or in the reverse of their definition, or as DDP's own do.
    bucket_order: Literal["arrival", "reverse", "ddp"] = "arrival"
    gradients_in_buckets: bool = False  # and not beside them
    settling_steps: int = 1
    predictable: bool = False  # `simulate` has its plan

    @property
    def sees_whole_gradients(self) -> bool:
        return not (self.sharder or self.has_server)

    @property
    def lacking(self) -> frozenset[str]:
        """The settings that only other strategies have."""
        return _PARTICULAR - self.own_settings


_NO_SYNC = frozenset({"no_sync"})
_DDP = StrategySpec("ddp.TorchDDP", DDP_OPTIONS | _NO_SYNC, bucket_order="ddp", predictable=True)
_FSDP = StrategySpec("fsdp.Fsdp", _NO_SYNC | {"blocks"}, sharder="fsdp", predictable=True)
_DEEPSPEED = StrategySpec("deepspeed_zero.DeepSpeedZero", sharder="deepspeed")
STRATEGIES = {
    "ddp": _DDP._replace(own_settings=_DDP.own_settings | {"gradient_dtype", "powersgd_rank", "compile"}),
    "naive": StrategySpec("naive.Naive", _NO_SYNC, predictable=True),
    "bucketed": StrategySpec(
        "bucketed.Bucketed",
        SIZING | _NO_SYNC | {"all_reduce"},
        bucket_order="reverse",
        gradients_in_buckets=True,
        predictable=True,
    ),
    "parameter-server": StrategySpec("parameter_server.ParameterServer", has_server=True, predictable=True),
    "horovod-style": StrategySpec("horovod_style.HorovodStyle", SIZING, predictable=True),
    "zero1": _DDP._replace(home="zero1.Zero1", stage=1),
    "zero2": _FSDP._replace(stage=2),
    "zero3": _FSDP._replace(stage=3),
    "deepspeed-1": _DEEPSPEED._replace(stage=1),
    "deepspeed-2": _DEEPSPEED._replace(stage=2),
    "deepspeed-3": _DEEPSPEED._replace(stage=3, settling_steps=2),
}
ALIASES = {"fsdp": "zero3"}
_PARTICULAR = frozenset().union(*(spec.own_settings for spec in STRATEGIES.values()))
