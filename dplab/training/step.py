"""The one training step."""

from contextlib import AbstractContextManager, nullcontext

import torch

from dplab.config.settings import Settings
from dplab.errors import Refusal
from dplab.tracing import graphs
from dplab.tracing.tracer import StepTracer
from dplab.training.job import Job
from dplab.training.model import TORCH_DTYPES
from dplab.training.strategies.base import MissingGradients, Strategy

_NAMES_SHOWN = 8


def train_step(
    job: Job, strategy: Strategy, settings: Settings, scaler: torch.GradScaler, tracer: StepTracer, micro_batches: int
) -> None:
    for micro_batch in range(micro_batches):
        synchronised = micro_batch == micro_batches - 1 or not settings.no_sync
        # no_sync must enclose forward too: that is where DDP decides whether backward will all-reduce.
        with nullcontext() if synchronised else strategy.no_sync():
            tracer.enter("data")
            batch, samples = job.batches.next()
            if not micro_batch:
                tracer.note_batch(job.batches.on_host)
            tracer.enter("forward")
            with autocast(job.device, settings):
                loss = scalar_loss(job.workload.loss(strategy.model, batch))
            tracer.note_loss(loss, samples)
            tracer.enter("backward")
            strategy.backward(scaler.scale(loss / micro_batches if micro_batches > 1 else loss))
        if synchronised:
            if not strategy.waits_in_backward:
                tracer.enter("sync")
            try:
                strategy.finish_reducing()
            except MissingGradients:
                raise Refusal(_explain_missing_gradients(job, loss, settings)) from None
    if settings.max_grad_norm is not None:
        tracer.enter("clip")
        scaler.unscale_(strategy.optimizer)
        strategy.clip(settings.max_grad_norm)
    tracer.enter("optimizer")
    strategy.step(scaler)


def autocast(device: torch.device, settings: Settings) -> AbstractContextManager[object]:
    return torch.autocast(device.type, TORCH_DTYPES[settings.autocast]) if settings.autocast else nullcontext()


def scalar_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise Refusal(
            f"The loss function returned a {type(loss).__name__}; return a scalar tensor, "
            "such as output.loss or output.mean(), without .item()."
        )
    if loss.numel() != 1:
        raise Refusal(f"The loss has shape {list(loss.shape)}, which is no scalar; reduce it with .mean().")
    if not loss.requires_grad:
        raise Refusal("The loss has no gradient, so this rank would skip backward; remove detach() or no_grad().")
    return loss


def _explain_missing_gradients(job: Job, loss: torch.Tensor, settings: Settings) -> str:
    reached = graphs.leaves([loss])
    # After accumulation a gradient may stem from an earlier micro-batch; then only the graph tells.
    missing = [name for name, p in job.named.items() if p.grad is None]
    missing = missing or [name for name, p in job.named.items() if id(p) not in reached]
    if not reached & set(map(id, job.parameters)):
        return "The loss does not depend on the model, so this rank skipped its backward; compute it from model(...)."
    if not missing or settings.find_unused_parameters:
        return "Backward all-reduced no gradients; the loss must come from calling model(...), not model.module(...)."
    more = f" and {len(missing) - _NAMES_SHOWN} more" if len(missing) > _NAMES_SHOWN else ""
    under = "" if "find_unused_parameters" in settings.spec.own_settings else "strategy='ddp' and "
    return (
        f"No gradient reached {', '.join(missing[:_NAMES_SHOWN])}{more}, so its bucket would never be sent. "
        f"Pass {under}find_unused_parameters=True, or freeze it with requires_grad_(False), or use it in the loss."
    )
