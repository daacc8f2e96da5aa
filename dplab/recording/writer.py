"""One rank's file of a recording."""

import itertools
import os
import secrets
import time
from pathlib import Path

import torch.distributed as dist

from dplab.io import runfile
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import Tables
from dplab.tracing.metadata_builder import MetadataBuilder
from dplab.tracing.records import StepRecord, to_rank_step

_RECORDINGS = itertools.count()


def agree_on_name() -> str:
    """The first rank to ask names the recording. No rank waits for another."""
    assert dist.group.WORLD is not None
    key = f"dplab/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_RECORDINGS)}"
    now = time.time()
    own = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}{int(now % 1 * 1e3):03}-{secrets.token_hex(2)}"
    return dist.group.WORLD.get_group_store().compare_set(key, "", own).decode()


def clock_name() -> str:
    """The same for processes that share a monotonic clock."""
    offsets = Path("/proc/self/timens_offsets")  # absent where Linux has no time namespaces
    return Path("/proc/sys/kernel/random/boot_id").read_text() + (offsets.read_text() if offsets.exists() else "")


class RankWriter:
    """Appends each step with one write, so that a killed job keeps all that it finished."""

    def __init__(self, folder: Path, facts: RunMetadata) -> None:
        self.builder = MetadataBuilder(facts)
        self._rank = dist.get_rank()
        self._clock = clock_name()
        self._names: dict[str, int] = {}
        self._written: RunMetadata | None = None
        self._stale = True
        name = f"{agree_on_name()}.rank{self._rank}.dplab"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / name).open("xb")
        self._file.write(runfile.PREAMBLE)

    def take(self, message: object) -> None:
        self.builder.take(self._rank, message)
        if not isinstance(message, StepRecord) or message.gradients:
            self._stale = True
        if not isinstance(message, StepRecord) or message.step < 0:
            return
        if message.clock_error_s * 1e3 > 1.5 * self.builder.known.clock_error_ms:
            self.builder.update(clock_error_ms=message.clock_error_s * 1e3)
        if self._stale or self.builder.known is not self._written:
            self._file.write(runfile.encode(runfile.About(self.builder.facts(), self._rank, self._clock)))
            self._written, self._stale = self.builder.known, False
        known = len(self._names)
        tables = Tables.of([to_rank_step(self._rank, message, 0.0)], self._names)
        self._file.write(
            runfile.encode(runfile.Rows(tables.steps.tobytes(), tables.spans.tobytes(), tables.names[known:]))
        )
        self._file.flush()

    def close(self, *, whole: bool = True) -> None:
        with self._file:
            if whole:
                self._file.write(runfile.encode(runfile.End()))
