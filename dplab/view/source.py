"""The library's own code, for reading in a lesson."""

from pathlib import Path

from IPython.display import Code

from dplab import checks

_STRATEGIES = Path(__file__).parents[1] / "training" / "strategies"


def source(name: str) -> Code:
    """A strategy's file, such as "bucketed", "parameter_server" or "all_reduce"."""
    files = {path.stem: path for path in sorted(_STRATEGIES.glob("[a-z]*.py"))}
    return Code(files[checks.one_of("file", name.replace("-", "_"), files)].read_text("utf-8"), language="python")
