"""split_embeddings: attaching the hooks that run a RowExchange beside stock DDP."""

import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dplab.errors import Refusal
from dplab.tracing import torch_private
from dplab.tracing.sites import stack
from dplab.training.embeddings.state import ATTACHED, Attached, SplitState
from dplab.training.embeddings.tables import embeddings_of

# Kept beside the model, so that it can still be copied and pickled.
_SPLITS = weakref.WeakKeyDictionary[nn.Module, SplitState]()


def split_embeddings[Model: nn.Module](model: Model) -> Model:
    """Call it before DistributedDataParallel(model). Of each embedding's last gradient, only the batch's rows are sent.

    The weights are those of plain DDP, and `state_dict` is unchanged. What would not be exact raises a ValueError.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"split_embeddings got a {type(model).__name__}; pass the torch.nn.Module.")
    if is_split(model):
        return model
    if any(isinstance(own, DistributedDataParallel) or torch_private.is_sharded(own) for own in model.modules()):
        raise Refusal("This model is already wrapped or sharded; call split_embeddings first, and use DDP.")
    if not (embeddings := embeddings_of(model)):
        raise Refusal("split_embeddings found no nn.Embedding that is trained and not sparse; leave it out.")
    untied = [own for own in embeddings if not own.tied]
    if len(untied) == sum(own.requires_grad for own in model.parameters()):
        raise Refusal("DDP needs a trained weight besides the untied embeddings; use nn.Embedding(sparse=True).")
    for module in (module for own in embeddings for module in own.lookups):
        module.forward = partial(_look_up, module.forward)  # type: ignore[method-assign]
    hidden = {name for own in untied for name in own.names}
    torch_private.ignore_in_ddp(model, torch_private.ignored_by_ddp(model) | hidden)
    hooks = [
        model.register_forward_pre_hook(_before_forward),
        model.register_forward_hook(_after_forward, always_call=True),
    ]
    vars(model)[ATTACHED] = Attached({name for own in embeddings for name in own.names}, hidden, hooks)
    return model


def join_embeddings(model: nn.Module) -> None:
    """Undo `split_embeddings`."""
    attached = vars(model).pop(ATTACHED)
    for hook in attached.hooks + (_SPLITS.pop(model).hooks if model in _SPLITS else []):
        hook.remove()
    for module in (module for own in embeddings_of(model) for module in own.lookups):
        module.forward = module.forward.args[0]  # type: ignore[method-assign, attr-defined]
    torch_private.ignore_in_ddp(model, torch_private.ignored_by_ddp(model) - attached.hidden)


def is_split(model: nn.Module) -> bool:
    return any(ATTACHED in vars(own) for own in model.modules())


def hidden_names(model: nn.Module) -> set[str]:
    """Of the weights that DDP is to ignore."""
    return vars(model)[ATTACHED].hidden if ATTACHED in vars(model) else set()


def row_bucket(model: nn.Module) -> list[list[Tensor]]:
    """The weights whose rows follow DDP's last bucket, if there are any."""
    exchanges = (_SPLITS[own].exchange for own in model.modules() if own in _SPLITS)
    return [[table.weight for table in exchange.tables] for exchange in exchanges if exchange]


def _is_within_call_of(model: nn.Module) -> bool:
    calls = (own for own in stack(sys._getframe()) if own.f_code is torch_private.MODULE_CALL)
    return sum(own.f_locals["self"] is model for own in calls) > 1


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: nn.Module, _: object) -> None:
    if model not in _SPLITS:
        _SPLITS[model] = SplitState(model)
    split = _SPLITS[model]
    # An interrupt skips _after_forward, so the depth alone does not tell a call within a call.
    split.depth = split.depth + 1 if split.depth and _is_within_call_of(model) else 1
    if split.depth == 1 and SplitState.in_forward is split:
        SplitState.in_forward = None
    if split.depth == 1 and torch.is_grad_enabled() and (ddp := torch_private.ddp_in_forward()):
        split.before_forward(model, ddp)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _look_up(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with SplitState.in_forward or nullcontext():
        return forward(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(model: nn.Module, _: object, output: Any) -> None:
    if not (split := _SPLITS.get(model)):
        return
    split.depth = max(split.depth - 1, 0)
    if split is SplitState.in_forward and not split.depth:
        SplitState.in_forward = None
        if output is not None:  # else forward has raised, or skips this batch
            split.after_forward(output)
