"""The parts of a model that FSDP gathers one at a time, and that activation checkpointing recomputes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import nn
from torch.utils.checkpoint import checkpoint

from dplab import checks
from dplab.errors import Refusal
from dplab.timeline.observations import Structure
from dplab.training.selective import keep_every_other_product


def find_blocks(model: nn.Module, names: tuple[str, ...] | None = None) -> list[nn.Module]:
    """By class name or path if named; else the members of the outermost lists of layers."""
    if not names:
        # A weight that is tied to one outside its block must stay with the root.
        uses = _uses(model)
        return [block for block in dict.fromkeys(_listed(model)) if _uses(block).items() <= uses.items()]
    inner = [(path, type(module).__name__, module) for path, module in model.named_modules() if path]
    for name in names:
        if not any(name in entry[:2] for entry in inner):
            raise Refusal(checks.unknown("block", name, dict.fromkeys(kind for _, kind, _ in inner)))
    paths = {path: module for path, kind, module in inner if path in names or kind in names}
    return [module for path, module in paths.items() if not any(path.startswith(f"{outer}.") for outer in paths)]


def structure_of(model: nn.Module, names: tuple[str, ...] | None) -> Structure:
    """Blocks go by their class where that says the same, and else by their paths."""
    blocks = find_blocks(model, names)
    classes = sorted({type(block).__name__ for block in blocks})
    listing = f"[module for module in model.modules() if type(module).__name__ in {classes!r}]"
    if [own for own in model.modules() if type(own).__name__ in classes] != blocks:
        paths = [path for path, own in model.named_modules() if own in blocks]
        listing = f"[model.get_submodule(path) for path in {paths!r}]"
    return Structure(listing, hasattr(getattr(model, "config", None), "use_cache"))


@contextmanager
def checkpointed(model: nn.Module, blocks: list[nn.Module], how: str | None) -> Iterator[None]:
    """The blocks' names stay as they are."""
    if how and not blocks:
        raise Refusal("activation_checkpointing found no list of layers in the model; name its blocks with blocks=.")
    with ExitStack() as undo:
        for block in blocks if how else ():
            options: dict[str, Any] = {"context_fn": keep_every_other_product} if how == "selective" else {}
            recomputed = partial(checkpoint, block.forward, use_reentrant=False, **options)
            undo.enter_context(mock.patch.object(block, "forward", recomputed))
        # Hugging Face's cache of keys and values would grow again in the second forward.
        for config in {
            id(own.config): own.config for own in model.modules() if how and hasattr(own, "config")
        }.values():
            if getattr(config, "use_cache", False):
                undo.enter_context(mock.patch.object(config, "use_cache", False))
        yield


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    members = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and len(members) > 1
    for member in members:
        # A ModuleList is never called, so FSDP would never gather it.
        if is_list and not isinstance(member, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            yield member
        else:
            yield from _listed(member)
