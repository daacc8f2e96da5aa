"""Settings as the arguments of Trainer, Accelerate and Lightning."""

from collections.abc import Iterator
from typing import Any

from dplab.config.settings import POWERSGD_START, Settings
from dplab.search.hooks import compression_hook

_DDP_ARGUMENTS = {"forward_sync_buffers": "broadcast_buffers"}  # they all know it by its older name
_TRAINERS = ("bucket_cap_mb", "broadcast_buffers", "static_graph")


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


def trainer(settings: Settings, optimizer: str) -> str:
    return _call(
        "TrainingArguments",
        ddp_find_unused_parameters=settings.find_unused_parameters,  # it is on unless it is turned off
        **{f"ddp_{name}": value for name, value in _ddp(settings).items() if name in _TRAINERS},
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=_accumulation(settings),
        optim="adamw_torch_fused" if settings.fused_optimizer and optimizer == "AdamW" else None,
        torch_compile_backend=settings.compile,
        **{settings.autocast: True} if settings.autocast else {},
    )


def accelerate(settings: Settings) -> str:
    hook = "POWER_SGD" if settings.powersgd_rank else (settings.gradient_dtype or "").upper()
    state = {"matrix_approximation_rank": settings.powersgd_rank, "start_powerSGD_iter": POWERSGD_START}
    handler = _call(
        "DistributedDataParallelKwargs",
        **_ddp(settings),
        comm_hook=_Raw(f"DDPCommunicationHookType.{hook}") if hook else None,
        comm_state_option=state if settings.powersgd_rank else None,
    )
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
    lacking = {"bucket views": settings.gradient_as_bucket_view, "communication hooks": hooked}
    yield "A framework wraps the model itself. In place of wrap:"
    if settings.split_embeddings:
        yield "  First call dplab.split_embeddings(model), under Lightning on the LightningModule."
    yield f"  Trainer:    {trainer(with_one_cap, optimizer)}"
    yield f"  Accelerate: {accelerate(with_one_cap)}"
    yield f"  Lightning:  {lightning(settings)}"
    if missing := " or ".join(name for name, used in lacking.items() if used):
        yield f"  Trainer has no argument for {missing}."
    if settings.batch_size:
        yield f"  Under the others, give the DataLoader batch_size={settings.batch_size}."
    if not settings.forward_sync_buffers:
        yield "  Under this name, buffers are not copied at the start either: build them from one seed on all ranks."
    if hooked:
        yield "  The others' communication hooks need NCCL."
    if settings.compile:
        yield "  Under Lightning, call torch.compile(model) yourself."
