"""split_embeddings: the hooks that run a RowExchange beside stock DDP, and what they refuse."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from dplab.errors import Refusal
from dplab.tracing import graphs, torch_private
from dplab.training.embeddings.exchange import RowExchange, Table
from dplab.training.embeddings.tables import embeddings_of

Model = TypeVar("Model", bound=nn.Module)
_HOOKS = "_dplab_split_hooks"
# Kept beside the model, so that it can still be copied and pickled.
_SPLITS = weakref.WeakKeyDictionary[nn.Module, "_Split"]()


def split_embeddings(model: Model) -> Model:
    """Call it before DistributedDataParallel(model). Of each embedding's last gradient, only the batch's rows are sent.

    The weights are those of plain DDP. Outside DDP's forward, the model is as it was.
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
    torch_private.ignore_in_ddp(model, torch_private.ignored_by_ddp(model) | hidden_names(model))
    vars(model)[_HOOKS] = [
        model.register_forward_pre_hook(_before_forward),
        model.register_forward_hook(_after_forward, always_call=True),
    ]
    return model


def join_embeddings(model: nn.Module) -> None:
    """Undo `split_embeddings`."""
    for hook in vars(model).pop(_HOOKS) + (_SPLITS.pop(model).hooks if model in _SPLITS else []):
        hook.remove()
    for module in (module for own in embeddings_of(model) for module in own.lookups):
        module.forward = module.forward.args[0]  # type: ignore[method-assign, attr-defined]
    torch_private.ignore_in_ddp(model, torch_private.ignored_by_ddp(model) - hidden_names(model))


def is_split(model: nn.Module) -> bool:
    return any(_HOOKS in vars(own) for own in model.modules())


def hidden_names(model: nn.Module) -> set[str]:
    """Of the weights that DDP is to ignore."""
    return {name for own in embeddings_of(model) if not own.tied for name in own.names}


def row_bucket(model: nn.Module) -> list[list[Tensor]]:
    """The weights whose rows follow DDP's last bucket, if there are any."""
    exchanges = (_SPLITS[own].exchange for own in model.modules() if own in _SPLITS)
    return [[table.weight for table in exchange.tables] for exchange in exchanges if exchange]


class _Split(TorchFunctionMode):
    """One model's state. While an nn.Embedding runs, it sees F.embedding, so a subclass may shift or scale."""

    in_forward: ClassVar["_Split | None"] = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.exchange: RowExchange | None = None
        self._embeddings = embeddings_of(model)
        self._has_run = self._syncing = self._ends_backward = self._tolerates_unused = False
        self._with_gradient: set[str] = set()
        self.hooks = [
            own.weight.register_post_accumulate_grad_hook(partial(self._on_dense_gradient, own.names[0]))
            for own in self._embeddings
        ]

    @property
    def _tables(self) -> list[Table]:
        return self.exchange.tables if self.exchange else []

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        if not self._has_run:
            self._start(ddp)
        if not self.exchange:
            return
        if torch_private.is_joinable(ddp):
            raise Refusal("Under join, a rank without data would not send its rows; leave out split_embeddings.")
        for table in self._tables:
            if torch_private.has_users_gradient_hooks(table.weight):
                raise Refusal(f"A hook on {table.name} would miss the lookups' gradient; leave out split_embeddings.")
            table.gradient = None  # of a backward that failed
        # As for DDP, one synchronised forward makes the next backward reduce.
        self._syncing = ddp.require_backward_grad_sync or self.exchange.is_due
        self._ends_backward, _Split.in_forward = False, self
        self.exchange.catch_up()

    def _start(self, ddp: DistributedDataParallel) -> None:
        if torch_private.changes_weights_in_step(ddp):
            raise Refusal("DDP's mixed_precision and an optimizer in backward would miss the rows; leave one out.")
        # If DDP wraps an outer module, it has not been told to ignore anything, and keeps the untied tables.
        reduced = set(torch_private.weights_of(ddp))
        split = [own for own in self._embeddings if own.tied or own.weight not in reduced]
        if len({own.weight.device for own in split}) > 1:
            raise Refusal("The embeddings are on several devices; move them to one, or leave out split_embeddings.")
        if split:
            tied = {own.names[0] for own in split if own.weight in reduced}
            self.exchange = RowExchange({own.names[0]: own.weight for own in split}, tied, ddp.process_group)
        self._tolerates_unused, self._has_run = ddp.find_unused_parameters or ddp.static_graph, not split

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        if function is nn.functional.embedding and torch.is_grad_enabled():
            indices, weight, *rest = arguments
            table = next((own for own in self._tables if own.weight is weight), None)
            # Under no_sync a tied table needs nothing: its gradient goes with the head's part of a later backward.
            if self.exchange and table and weight.requires_grad and (self._syncing or not table.tied):
                table.looked_up.index_fill_(0, indices.flatten().long(), 1)
                self.exchange.catch_up()
                return self._watched(function(indices, table.stand_in(), *rest, **keywords or {}))
        return function(*arguments, **keywords or {})

    def after_forward(self, output: Any) -> None:
        assert self.exchange
        # A rank that has looked nothing up must send its rows too.
        outputs = [self._watched(own) for own in torch_private.tensors_in_output(output) if own.grad_fn]
        if not self._has_run:
            self._has_run, used = True, graphs.leaves(outputs)
            for table in self._tables:
                table.used_whole = not table.tied and id(table.weight) in used
        if self._syncing:
            self.exchange.agree_on_rows()

    def _watched(self, tensor: Tensor) -> Tensor:
        tensor.grad_fn.register_prehook(self._on_backward)  # type: ignore[union-attr]
        return tensor

    def _on_backward(self, _: object) -> None:
        if not torch_private.backward_reaches_all_leaves():
            raise Refusal("autograd.grad and backward(inputs=) would miss the lookups; leave out split_embeddings.")
        if not self._ends_backward:
            self._ends_backward = True
            torch_private.after_backward(self._after_backward)

    def _after_backward(self) -> None:
        assert self.exchange
        self._ends_backward, with_gradient, self._with_gradient = False, self._with_gradient, set()
        if not self.exchange.is_due:
            for table in self._tables:
                table.keep_locally()
            return
        for table in self._tables:
            if table.tied and table.name not in with_gradient and not self._tolerates_unused:
                raise Refusal(
                    f"The head that {table.name} is tied to had no gradient, which DDP waits for; "
                    "pass find_unused_parameters=True, or leave out split_embeddings."
                )
        self.exchange.send_rows()
        torch_private.after_backward(self.exchange.add_rows)  # behind DDP's own callback

    def _on_dense_gradient(self, name: str, _: Tensor) -> None:
        self._with_gradient.add(name)
        table = next((own for own in self._tables if own.name == name), None)
        if table:
            is_lost = not (table.tied or table.used_whole)
        else:  # DDP's forward was never seen, and yet it may be ignoring this weight
            is_untied = any(own.names[0] == name and not own.tied for own in self._embeddings)
            is_lost = is_untied and not self._has_run and dist.is_initialized() and dist.get_world_size() > 1
        if is_lost:
            raise Refusal(
                f"{name} has a gradient from outside DDP's forward, or from a use that its first one lacked, "
                "which would not be averaged. Use it in every forward, or leave out split_embeddings."
            )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: nn.Module, _: object) -> None:
    if model not in _SPLITS:
        _SPLITS[model] = _Split(model)
    if torch.is_grad_enabled() and (ddp := torch_private.ddp_in_forward()):
        _SPLITS[model].before_forward(ddp)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _look_up(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with _Split.in_forward or nullcontext():
        return forward(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(model: nn.Module, _: object, output: Any) -> None:
    if (split := _Split.in_forward) and split is _SPLITS.get(model):
        _Split.in_forward = None
        if output is not None:  # else forward has raised
            split.after_forward(output)
