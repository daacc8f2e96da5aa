"""Runs operators on meta tensors, and counts their work and the bytes that are alive.

Note [Values]
Models branch on small integer tensors: Hugging Face leaves out the attention mask if no token is padding. So the
values of those that stem from the batch, and from no weight, are computed for real beside their meta tensors.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dplab.costs.gpus import Gpu
from dplab.simulation.shapes.operators import Work, work_of
from dplab.tracing import torch_private

_MOST_VALUES = 2**20
_META = torch.device("meta")


class _Known(NamedTuple):
    """What an operator does with such arguments. Meta kernels are slow, and a model's layers repeat."""

    work: Work
    layout: Any  # its result, with a _Layout for each new tensor


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _mapped(own, kind, function) for name, own in value.items()}
    return type(value)(_mapped(own, kind, function) for own in value) if type(value) in (list, tuple) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for own in value:
            yield from _tensors(own)


def _signature(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """It also collects the tensors."""
    parts: list[Any] = []
    for own in values:
        if isinstance(own, Tensor):
            tensors.append(own)
            parts.append((own.shape, own.stride(), own.dtype, own.is_meta))
        else:
            parts.append(_signature(own, tensors) if type(own) in (list, tuple) else (type(own), own))
    return tuple(parts)


class Counter(torch_private.DispatchMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu
        self._known: dict[Any, _Known] = {}
        self._aliasing: dict[Any, bool] = {}
        self._alive: dict[int, Any] = {}
        self._values: dict[int, Any] = {}  # by storage, a real one
        self.before_operator: Callable[[], None] | None = None
        self.unknown: dict[str, None] = {}
        """Operators of other libraries, whose FLOPs are not counted."""
        self.any_scalar = False
        """Whether `.item()` may return any value, as in an optimizer."""
        self.ms = self.flops = self.recomputed_flops = self.ms_at_peak = 0.0
        self.kernels = self.live = self.peak = 0

    def on_meta(self, real: Tensor) -> Tensor:
        """See Note [Values]."""
        meta = torch.empty_like(real, device=_META)
        if self._could_have_values(meta):
            self._remember(meta, real)
        return meta

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if (aliasing := self._aliasing.get(operator)) is None:
            aliasing = self._aliasing[operator] = torch_private.only_aliases(operator)
        # In backward, a function mode would otherwise be called for every look at a shape.
        with torch_private.without_function_modes():
            return operator(*arguments, **keywords) if aliasing else self._counted(operator, arguments, keywords)

    def _counted(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        inputs: list[Tensor] = []
        key = operator, _signature(arguments, inputs), _signature(keywords.items(), inputs)
        if keywords.get("device") != _META and not any(own.is_meta for own in inputs):
            return operator(*arguments, **keywords)
        if self.before_operator:
            self.before_operator()
        if not (known := self._known.get(key)):
            try:
                known = self._known[key] = self._learn(operator, arguments, keywords, inputs)
            except RuntimeError, NotImplementedError:  # its result depends on values
                if not self._have_values(inputs):
                    if self.any_scalar and torch_private.name_of(operator) == "_local_scalar_dense":
                        return 1.0
                    raise
                return _mapped(self._for_real(operator, arguments, keywords), Tensor, self.on_meta)
        self.peak = max(self.peak, self.live)
        new: list[Tensor] = []

        def allocate(layout: _Layout) -> Tensor:
            new.append(torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=_META))
            return new[-1]

        result = arguments[0] if known.layout is Ellipsis else _mapped(known.layout, _Layout, allocate)
        self._follow_values(operator, arguments, keywords, inputs, result, new)
        for own in new:
            self._watch(own, own.untyped_storage().nbytes())
        # Autograd sums gradients in place, except under a dispatch mode such as this.
        if not (operator is torch.ops.aten.add.Tensor and torch_private.inside_autograd()):
            self.peak = max(self.peak, self.live)
        work = known.work
        self.ms, self.kernels = self.ms + work.ms, self.kernels + (work.ms > 0)
        if work.flops and torch.is_grad_enabled() and torch_private.inside_autograd():
            self.recomputed_flops += work.flops
        else:
            self.flops, self.ms_at_peak = self.flops + work.flops, self.ms_at_peak + work.ms_at_peak
        return result

    def _learn(self, operator: Any, arguments: Any, keywords: Any, inputs: list[Tensor]) -> _Known:
        name, written = torch_private.name_of(operator), torch_private.written_by(operator, arguments, keywords)
        if operator.namespace not in ("aten", "prims"):
            self.unknown[f"{operator.namespace}::{name}"] = None
        if name.startswith("_foreach") and written:
            return _Known(work_of(name, arguments, inputs, list(_tensors(written)), self._gpu), None)
        here = _mapped(
            (arguments, keywords), Tensor, lambda own: own if own.is_meta or not own.dim() else own.to(_META)
        )
        result = operator(*here[0], **here[1])
        if written and result is here[0][0]:
            return _Known(work_of(name, arguments, inputs, [result], self._gpu), ...)
        layout = _mapped(result, Tensor, lambda own: _Layout(own.shape, own.stride(), own.dtype))
        return _Known(work_of(name, arguments, inputs, list(_tensors(result)), self._gpu), layout)

    def _watch(self, tensor: Tensor, nbytes: int) -> None:
        key = torch_private.storage_of(tensor)[0]

        def freed(_: object) -> None:
            self.live -= nbytes
            self._values.pop(key, None)
            del self._alive[key]

        if key not in self._alive:
            self.live += nbytes
            self._alive[key] = weakref.ref(tensor.untyped_storage(), freed)

    def _could_have_values(self, tensor: Tensor) -> bool:
        return not tensor.is_floating_point() and tensor.numel() <= _MOST_VALUES

    def _have_values(self, tensors: list[Tensor]) -> bool:
        return all(not own.is_meta or torch_private.storage_of(own)[0] in self._values for own in tensors)

    def _follow_values(self, operator: Any, arguments: Any, keywords: Any, inputs: Any, result: Any, new: Any) -> None:
        outputs = new or list(_tensors(result))
        if not (outputs and all(map(self._could_have_values, outputs))):
            return
        if not self._have_values(inputs) or torch_private.name_of(operator).startswith(("empty", "new_empty")):
            self._values.pop(torch_private.storage_of(outputs[0])[0], None)
            return
        for own, real in zip(new, _tensors(self._for_real(operator, arguments, keywords)), strict=False):
            self._watch(own, own.untyped_storage().nbytes())
            self._remember(own, real)

    def _remember(self, meta: Tensor, real: Tensor) -> None:
        self._watch(meta, 0)
        copy = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu").copy_(real)
        self._values[torch_private.storage_of(meta)[0]] = copy.untyped_storage()

    def _for_real(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        def real(own: Tensor) -> Tensor:
            if not own.is_meta:
                return own
            storage = self._values[torch_private.storage_of(own)[0]]
            return torch.empty(0, dtype=own.dtype).set_(storage, own.storage_offset(), own.shape, own.stride())

        on_cpu = keywords | {"device": "cpu"} if "device" in keywords else keywords
        return operator(*_mapped(arguments, Tensor, real), **_mapped(on_cpu, Tensor, real))
