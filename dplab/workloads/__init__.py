"""The built-in workloads. Nothing is downloaded: their data is synthetic, or comes with an installed package."""

import importlib

from dplab import checks
from dplab.config.workload import Workload

# Each name's module, imported on a rank only: the controller can list the names without torch.
_MODULES = {
    "gpt": "gpt",
    "gpt-tiny": "gpt",
    "gpt2": "gpt",
    "gpt2-medium": "gpt",
    "gpt2-large": "gpt",
    "gpt2-xl": "gpt",
    "gpt-text": "text",
    "digits": "digits",
    "mlp": "mlp",
    "resnet18": "resnet",
    "resnet50": "resnet",
}
NAMES = tuple(_MODULES)
DEFAULT = "gpt"


def check(workload: object) -> None:
    if isinstance(workload, str):
        checks.one_of("workload", workload, NAMES)
    elif not isinstance(workload, Workload):
        raise TypeError(
            f"The workload is a {type(workload).__name__}; pass dplab.Workload(model=..., data=..., loss=...) "
            f"or one of: {', '.join(NAMES)}."
        )


def create(name: str, device: str = "cpu") -> Workload:
    """The named workload, with sizes that suit `device`. `dataclasses.replace` makes variations of it."""
    checks.one_of("workload", name, NAMES)
    workload: Workload = importlib.import_module(f"dplab.workloads.{_MODULES[name]}").create(name, device != "cpu")
    return workload
