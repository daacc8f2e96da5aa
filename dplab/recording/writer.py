"""One rank's file of a recording."""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.distributed as dist

from dplab.io import runfile
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import ALL_RANKS, Tables
from dplab.tracing.metadata_builder import MetadataBuilder
from dplab.tracing.records import StepRecord, to_rank_step

_RECORDINGS = itertools.count()
_WRITE_EVERY_S = 0.5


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
    """Appends whole frames, so that a killed job keeps all that was written."""

    def __init__(self, folder: Path, facts: RunMetadata) -> None:
        self.builder = MetadataBuilder(facts)
        self._rank = dist.get_rank()
        self._clock = clock_name()
        self._names: dict[str, int] = {}
        self._groups = {ALL_RANKS: 0}
        self._written: RunMetadata | None = None
        self._stale = True
        name = f"{agree_on_name()}.rank{self._rank}.dplab"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / name).open("xb")
        self._file.write(runfile.PREAMBLE)
        self._file.flush()  # or a forked DataLoader worker could write it again

    def write(self, messages: Iterable[object]) -> None:
        steps = []
        for message in messages:
            self.builder.take(self._rank, message)
            self._stale |= not isinstance(message, StepRecord) or bool(message.gradients)
            if isinstance(message, StepRecord) and message.step >= 0:
                steps.append(message)
        if steps and steps[-1].clock_error_s * 1e3 > 1.5 * self.builder.known.clock_error_ms:
            self.builder.update(clock_error_ms=steps[-1].clock_error_s * 1e3)
        if self._stale or self.builder.known is not self._written:
            self._written, self._stale = self.builder.known, False
            self._file.write(runfile.encode(runfile.About(self.builder.facts(), self._rank, self._clock)))
        if steps:
            names, groups = len(self._names), len(self._groups)
            tables = Tables.of((to_rank_step(self._rank, step, 0.0) for step in steps), self._names, self._groups)
            self._file.write(runfile.encode(runfile.Rows.of(tables, names, groups)))
        self._file.flush()

    def close(self, *, whole: bool = True) -> None:
        with self._file:
            if whole:
                self._file.write(runfile.encode(runfile.End()))


class WriterThread:
    """Calls `write` twice a second, and when woken, so that the step neither encodes nor waits for a disk."""

    def __init__(self, write: Callable[[], None], device: torch.device) -> None:
        self._write, self._device = write, device
        self._wake = threading.Event()
        self.wake = self._wake.set
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="dplab-writer", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while True:
            self._wake.wait(_WRITE_EVERY_S)
            self._wake.clear()
            if self._stopping:
                return
            self._write()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()
