"""The parts of a model that FSDP gathers one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from dplab import checks
from dplab.errors import Refusal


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
