"""The ways of doing data parallelism, and the settings that each can honour."""

from typing import NamedTuple

SIZING = frozenset({"bucket_cap_mb", "bucket_cap_mb_list"})
DDP_OPTIONS = SIZING | {"gradient_as_bucket_view", "find_unused_parameters", "static_graph", "forward_sync_buffers"}


class Traits(NamedTuple):
    home: str  # "module.Class" in dplab.worker.strategies
    own_settings: frozenset[str] = frozenset()
    stage: int = 0  # of ZeRO: from 1 the optimizer's state is sharded, from 2 the gradients, at 3 the weights
    loss_scaling: bool = True  # every rank sees the whole gradient, so all agree when fp16 overflows


_DEEPSPEED = "deepspeed_zero.DeepSpeedZero"
STRATEGIES = {
    "ddp": Traits("ddp.TorchDDP", DDP_OPTIONS | {"gradient_dtype", "powersgd_rank", "compile", "no_sync"}),
    "naive": Traits("naive.Naive", frozenset({"no_sync"})),
    "bucketed": Traits("bucketed.Bucketed", SIZING | {"all_reduce", "no_sync"}),
    "parameter-server": Traits("parameter_server.ParameterServer", loss_scaling=False),
    "horovod-style": Traits("horovod_style.HorovodStyle", SIZING),
    "zero1": Traits("zero1.Zero1", DDP_OPTIONS | {"no_sync"}, stage=1),
    "zero2": Traits("fsdp.Fsdp", frozenset({"blocks", "no_sync"}), stage=2, loss_scaling=False),
    "zero3": Traits("fsdp.Fsdp", frozenset({"blocks", "no_sync"}), stage=3, loss_scaling=False),
    "deepspeed-1": Traits(_DEEPSPEED, stage=1, loss_scaling=False),
    "deepspeed-2": Traits(_DEEPSPEED, stage=2, loss_scaling=False),
    "deepspeed-3": Traits(_DEEPSPEED, stage=3, loss_scaling=False),
}
ALIASES = {"fsdp": "zero3"}
# The settings that not every strategy has.
PARTICULAR = frozenset().union(*(traits.own_settings for traits in STRATEGIES.values()))
