"""Settings as the arguments of Trainer, Accelerate and Lightning."""

from collections.abc import Iterator
from typing import Any

from dplab.config.settings import POWERSGD_START, Settings
from dplab.search.hooks import compression_hook

_DDP_ARGUMENTS = {"forward_sync_buffers": "broadcast_buffers"}  # they all know it by its older name
_TRAINERS = ("find_unused_parameters", "bucket_cap_mb", "broadcast_buffers", "static_graph")


class _Raw(str):
    """Source text among values."""

    def __repr__(self) -> str:
        return str(self)


def _call(name: str, **arguments: Any) -> _Raw:
    """Without the arguments that are None."""
    return _Raw(f"{name}({', '.join(f'{key}={own!r}' for key, own in arguments.items() if own is not None)})")


def _ddp(settings: Settings) -> dict[str, Any]:
    return {_DDP_ARGUMENTS.get(name, name): value for name, value in settings.ddp_kwargs().items()}


def _accumulation(settings: Settings) -> int | None:
    return settings.accumulate if settings.accumulate > 1 or settings.batch_size else None


def trainer_can(settings: Settings) -> bool:
    """Under FSDP its bf16=True also reduces in bf16."""
    is_its_own = settings.strategy == "ddp" or settings.spec.sharder == "fsdp"
    same_dtypes = (settings.reduce_dtype or settings.param_dtype) == settings.param_dtype
    return is_its_own and same_dtypes and settings.activation_checkpointing != "selective"


def _trainers_fsdp(settings: Settings, world_size: int) -> dict[str, Any]:
    shards = settings.shards(world_size)
    mesh = _call("ParallelismConfig", dp_replicate_size=world_size // shards, dp_shard_size=shards)
    return {
        "fsdp": True,
        "fsdp_config": {"version": 2, "reshard_after_forward": settings.spec.stage == 3},
        "parallelism_config": mesh if shards < world_size else None,
    }


def trainer(settings: Settings, optimizer: str = "", world_size: int = 1) -> str:
    ddp = {"find_unused_parameters": settings.find_unused_parameters} | _ddp(settings)  # on, unless it is turned off
    of_ddp = {f"ddp_{name}": value for name, value in ddp.items() if name in _TRAINERS}
    return _call(
        "TrainingArguments",
        **_trainers_fsdp(settings, world_size) if settings.spec.sharder else of_ddp,
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=_accumulation(settings),
        accelerator_config=None if settings.no_sync else {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
        activation_checkpointing=bool(settings.activation_checkpointing) or None,
        optim="adamw_torch_fused" if settings.fused_optimizer and optimizer == "AdamW" else None,
        torch_compile_backend=settings.compile,
        **{settings.half: True} if settings.half else {},
    )


def _hook(settings: Settings) -> dict[str, Any]:
    """As Accelerate takes it."""
    if rank := settings.powersgd_rank:
        state = {"matrix_approximation_rank": rank, "start_powerSGD_iter": POWERSGD_START}
        return {"comm_hook": _Raw("DDPCommunicationHookType.POWER_SGD"), "comm_state_option": state}
    half = settings.gradient_dtype
    return {"comm_hook": _Raw(f"DDPCommunicationHookType.{half.upper()}")} if half else {}


def before_trainer_trains(settings: Settings) -> list[str]:
    """Statements for what TrainingArguments has no argument for."""
    rest = {name: value for name, value in _ddp(settings).items() if name not in _TRAINERS} | _hook(settings)
    return [f"trainer.accelerator.ddp_handler.{name} = {value!r}" for name, value in rest.items()]


def in_trainers_words(settings: Settings, optimizer: str = "", world_size: int = 1) -> Iterator[str]:
    yield f"  Trainer:    {(arguments := trainer(settings, optimizer, world_size))}"
    statements = before_trainer_trains(settings)
    yield from (f"              {own}" for own in ["and before trainer.train():"] * bool(statements) + statements)
    for name in ("ParallelismConfig", "DDPCommunicationHookType"):
        if any(name in own for own in (arguments, *statements)):
            yield f"              with: from accelerate import {name}"


def accelerate(settings: Settings) -> str:
    handler = _call("DistributedDataParallelKwargs", **_ddp(settings), **_hook(settings))
    return _call(
        "Accelerator",
        kwargs_handlers=[handler],
        gradient_accumulation_steps=_accumulation(settings),
        mixed_precision=settings.autocast,
        dynamo_backend=settings.compile,
    )


def lightning(settings: Settings) -> str:
    hook, state = settings.gradient_dtype and _Raw(compression_hook(settings.gradient_dtype)), None
    if rank := settings.powersgd_rank:
        hook, state = _Raw("powerSGD_hook"), _Raw(f"PowerSGDState(None, {rank}, start_powerSGD_iter={POWERSGD_START})")
    return _call(
        "Trainer",
        strategy=_call("DDPStrategy", **_ddp(settings), ddp_comm_hook=hook, ddp_comm_state=state),
        accumulate_grad_batches=_accumulation(settings),
        precision=settings.autocast and {"bf16": "bf16-mixed", "fp16": "16-mixed"}[settings.autocast],
    )


def in_frameworks_words(settings: Settings, with_one_cap: Settings, optimizer: str) -> Iterator[str]:
    """`with_one_cap` is for those that take no size for each bucket."""
    if settings.strategy != "ddp":
        yield f"Trainer, Accelerate and Lightning set up {settings.strategy} by configurations of their own."
        return
    hooked = settings.gradient_dtype or settings.powersgd_rank
    yield "A framework wraps the model itself. In place of wrap:"
    if settings.split_embeddings:
        yield "  First call dplab.split_embeddings(model), under Lightning on the LightningModule."
    yield from in_trainers_words(with_one_cap, optimizer)
    yield f"  Accelerate: {accelerate(with_one_cap)}"
    yield f"  Lightning:  {lightning(settings)}"
    if settings.fused_optimizer:
        yield "  Trainer's AdamW is fused by default, so under Trainer the gain is smaller."
    if settings.batch_size:
        yield f"  Under the others, give the DataLoader batch_size={settings.batch_size}."
    if not settings.forward_sync_buffers:
        yield "  Under this name, buffers are not copied at the start either: build them from one seed on all ranks."
    if hooked:
        yield "  Their communication hooks need NCCL."
    if settings.compile:
        yield "  Under Lightning, call torch.compile(model) yourself."
