"""On meta tensors torch ignores autocast and has no fused kernels. This chooses what a device would."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dplab.tracing import torch_private

# Of the autocast lists, the operators that decide a model's activations.
_DOWN = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d",
         "conv_transpose2d", "scaled_dot_product_attention"}  # fmt: skip
_UP = {"cpu": {"cross_entropy", "mse_loss"}}
_UP["cuda"] = _UP["cpu"] | {"layer_norm", "group_norm", "softmax", "log_softmax", "pow"}


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    if attn_mask is None:
        return torch_private.flash_attention(query, key, value, is_causal)
    heads = query.shape[1]
    key, value = (
        own.repeat_interleave(heads // own.shape[1], 1) if own.shape[1] < heads else own for own in (key, value)
    )
    bias = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return torch_private.masked_attention(query, key, value, bias)


def _dropout(inputs: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(inputs, p, True)[0] if training and p else inputs


def _rms_norm(inputs: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
    return torch.layer_norm(inputs, normalized_shape, weight)  # the same traffic, and the same saved tensors


class Kernels(TorchFunctionMode):
    def __init__(self, device: str, autocast: torch.dtype | None) -> None:
        super().__init__()
        self._dtypes = dict.fromkeys(_DOWN, autocast) | dict.fromkeys(_UP[device], torch.float32) if autocast else {}
        self._fused: dict[str, Any] = {"dropout": _dropout, "rms_norm": _rms_norm} if device == "cuda" else {}
        self.cache: dict[int, Tensor] | None = {}
        """autocast keeps its copies of trained weights until it ends."""

    def cached_bytes(self, module: nn.Module) -> int:
        cache = self.cache or {}
        return sum(cache[id(own)].nbytes for own in module.parameters() if id(own) in cache)

    def _fuses(self, *arguments: Any, dropout_p: float = 0.0, **_: Any) -> bool:
        """A CPU has no fused attention with dropout."""
        return bool(self._fused) or not (dropout_p or any(arguments[4:5]))

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or value.dtype == dtype:
            return value
        if self.cache is None or not (isinstance(value, nn.Parameter) and value.requires_grad) or dtype.itemsize > 2:
            return value.to(dtype)
        if id(value) not in self.cache:
            self.cache[id(value)] = value.to(dtype)
        return self.cache[id(value)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if dtype := self._dtypes.get(name):
            args = [self._cast(own, dtype) for own in args]
        if name == "scaled_dot_product_attention" and args and args[0].dim() == 4 and self._fuses(*args, **kwargs):
            return _attention(*args, **kwargs)
        if name == "multi_head_attention_forward":  # whose own calls a mode would not see
            with self, mock.patch.object(nn.functional, "has_torch_function", lambda _: False):
                return function(*args, **kwargs)
        return self._fused.get(name, function)(*args, **kwargs)
