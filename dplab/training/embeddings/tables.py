"""Which of a model's embeddings can be split."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn


class Embedding(NamedTuple):
    weight: nn.Parameter
    names: list[str]
    lookups: list[nn.Embedding]
    tied: bool  # another kind of module holds it too


def embeddings_of(model: nn.Module, *, frozen_too: bool = False) -> list[Embedding]:
    """Those that are trained, and have dense gradients."""
    holders = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, weight in module.named_parameters(path, recurse=False):
            holders[weight].append((name, module, isinstance(module, nn.Embedding) and weight is module.weight))
    found = []
    for weight, held in holders.items():
        lookups = list(dict.fromkeys(module for _, module, looks_up in held if looks_up))
        if lookups and (weight.requires_grad or frozen_too) and not any(own.sparse for own in lookups):
            found.append(Embedding(weight, [name for name, *_ in held], lookups, not all(own for *_, own in held)))
    return found
