"""What a user asks of a recording."""

from pathlib import Path
from typing import NamedTuple

from dplab import checks

NO_STEP = "No training step was seen. A step is a forward or backward, and then the step of a torch.optim.Optimizer."


class Options(NamedTuple):
    folder: str
    trace_every: int | None
    batch_size: int | None
    sequence_length: int | None

    @classmethod
    def of(cls, folder: Path, *numbers: int | None) -> Options:
        """The folder is made absolute, since a script may change its directory."""
        named = zip(cls._fields[1:], numbers, strict=True)
        checked = (None if value is None else checks.whole_number(name, value, least=1) for name, value in named)
        return cls(str(folder.expanduser().absolute()), *checked)
