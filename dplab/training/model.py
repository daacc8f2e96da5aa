"""Building the user's model, and describing it to the controller."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from dplab.config.workload import Workload
from dplab.errors import Refusal
from dplab.timeline.metadata import Parameter
from dplab.timeline.observations import ModelDescription
from dplab.tracing.torch_private import ignored_by_ddp, whole_shape
from dplab.training.batches import map_tensors
from dplab.training.blocks import find_blocks
from dplab.training.embeddings.split import hidden_names
from dplab.training.embeddings.tables import embeddings_of
from dplab.units import FULL_DTYPES, dtype_name

TORCH_DTYPES: dict[str | None, torch.dtype] = {name: getattr(torch, own) for name, own in FULL_DTYPES.items()}


def build_module(workload: Workload) -> nn.Module:
    module = workload.model if isinstance(workload.model, nn.Module) else workload.model()
    if not isinstance(module, nn.Module):
        raise Refusal(f"The model factory returned a {type(module).__name__}; return a torch.nn.Module.")
    if not trainable(module):
        raise Refusal("The model has no parameter that requires a gradient; unfreeze at least one.")
    return module


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters whose gradients are averaged, in the order of definition."""
    ignored = ignored_by_ddp(module) - hidden_names(module)
    return {name: p for name, p in module.named_parameters() if p.requires_grad and name not in ignored}


def cast_inputs(module: nn.Module, dtype: torch.dtype) -> RemovableHandle:
    """As FSDP's mixed precision does."""

    def cast(_: nn.Module, *inputs: Any) -> Any:
        return map_tensors(inputs, lambda own: own.to(dtype) if own.is_floating_point() else own)

    return module.register_forward_pre_hook(cast, with_kwargs=True)


def _whole_bytes(parameter: nn.Parameter) -> int:
    return math.prod(whole_shape(parameter)) * parameter.element_size()


def describe(module: nn.Module, name: str | None, blocks: tuple[str, ...] | None = None) -> ModelDescription:
    names = defaultdict(list)
    for alias, parameter in module.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(alias)
    sparse = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
    block = {id(p): number for number, own in enumerate(find_blocks(module, blocks)) for p in own.parameters()}

    tables: dict[int, Any] = {id(own.weight): "tied" if own.tied else "untied" for own in embeddings_of(module)}

    def described(own: str, p: nn.Parameter) -> Parameter:
        about = whole_shape(p), dtype_name(p.dtype), _whole_bytes(p), tuple(names[id(p)][1:])
        return Parameter(own, *about, id(p) in sparse, block.get(id(p), -1), tables.get(id(p), ""))

    parameters = tuple(described(own, p) for own, p in trainable(module).items())
    signature = {
        own: f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{'' if tensor.requires_grad else ', not trained'}"
        for own, tensor in (*module.named_parameters(), *module.named_buffers())
    }
    frozen = tuple(described(own, p) for own, p in module.named_parameters() if not p.requires_grad)
    # Hugging Face's from_pretrained hands a model over like that.
    notes = () if module.training else ("The model is in eval mode, so without dropout; .train() changes that.",)
    return ModelDescription(name or type(module).__name__, parameters, signature, notes, frozen)
