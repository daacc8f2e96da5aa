"""Following one model's forward and backward: when its rows are exchanged, and what would not be exact."""

import re
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from dplab.errors import Refusal
from dplab.tracing import graphs, torch_private
from dplab.training.embeddings.exchange import RowExchange, Table
from dplab.training.embeddings.tables import embeddings_of

_OTHER_REDUCTIONS = re.compile("powerSGD|localSGD|quantization|zero|optimizer|noop")  # among torch's hooks
ATTACHED = "_dplab_split"  # the model's attribute


class Attached(NamedTuple):
    names: set[str]  # of the weights that were split
    hidden: set[str]  # of those that DDP is to ignore
    hooks: list[RemovableHandle]


class SplitState(TorchFunctionMode):
    """One model's state. While an nn.Embedding runs, it sees F.embedding, so a subclass may shift or scale."""

    in_forward: ClassVar[SplitState | None] = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.exchange: RowExchange | None = None
        self._has_run = self._syncing = self._ends_backward = self._tolerates_unused = False
        self._with_gradient: set[str] = set()
        self.hooks: list[RemovableHandle] = []
        self.depth = 0  # of calls of the model within its own forward, as Lightning makes
        self._find_embeddings(model)

    def _find_embeddings(self, model: nn.Module) -> None:
        """By name, since they may have been resized or frozen."""
        names, self._hidden, _ = vars(model)[ATTACHED]
        self._embeddings = [own for own in embeddings_of(model, frozen_too=True) if names.intersection(own.names)]
        while self.hooks:
            self.hooks.pop().remove()
        for weight, (name, *_), *_ in self._embeddings:
            is_trained = weight.requires_grad
            hook = partial(self._on_dense_gradient, name)
            self.hooks.append(weight.requires_grad_().register_post_accumulate_grad_hook(hook))
            weight.requires_grad_(is_trained)

    @property
    def _tables(self) -> list[Table]:
        return self.exchange.tables if self.exchange else []

    def before_forward(self, model: nn.Module, ddp: DistributedDataParallel) -> None:
        if not self._has_run:
            self._find_embeddings(model)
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
        self._ends_backward, SplitState.in_forward = False, self
        self.exchange.catch_up()

    def _start(self, ddp: DistributedDataParallel) -> None:
        if any(own.tied and self._hidden.intersection(own.names) for own in self._embeddings):
            raise Refusal("An embedding was tied after split_embeddings; call it once the model is complete.")
        if _OTHER_REDUCTIONS.search(hook := torch_private.hook_of(ddp)):
            raise Refusal(f"The rows would bypass {hook}, which is no plain mean; leave out it or split_embeddings.")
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
        if function is nn.functional.embedding:
            indices, weight, *rest = arguments
            table = next((own for own in self._tables if own.weight is weight), None)
            if table and not torch.is_grad_enabled():  # a reentrant checkpoint will look it up again, in backward
                table.used_whole = not table.tied
            # Under no_sync a tied table needs nothing: its gradient goes with the head's part of a later backward.
            elif self.exchange and table and weight.requires_grad and (self._syncing or not table.tied):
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
                table.used_whole |= not table.tied and id(table.weight) in used
        if self._syncing:
            self.exchange.agree_on_rows()

    def _watched(self, tensor: Tensor) -> Tensor:
        tensor.grad_fn.register_prehook(self._on_backward)  # type: ignore[union-attr]
        return tensor

    def _on_backward(self, _: object) -> None:
        if not torch_private.backward_reaches_all_leaves():
            raise Refusal("autograd.grad and backward(inputs=) would miss the lookups; leave out split_embeddings.")
        if SplitState.in_forward is self:
            raise Refusal(
                "A backward inside forward, as in manual optimization, would miss the rows; leave out split_embeddings."
            )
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
            is_awaited = table.tied and table.weight.requires_grad and not self._tolerates_unused
            if is_awaited and table.name not in with_gradient:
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
