"""Keeps the workers warm and replaces broken ones. One caller at a time holds them, by a lease."""

import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from dplab.config.settings import Settings
from dplab.costs.link import Link
from dplab.errors import Abandoned, WorkerError
from dplab.runtime import protocol
from dplab.runtime.controller import blame
from dplab.runtime.controller.collector import Collector
from dplab.runtime.controller.placement import Placement
from dplab.runtime.controller.pool import Listener, Pool
from dplab.runtime.controller.process import Printed
from dplab.timeline.metadata import Hardware
from dplab.timeline.observations import Inspection, ModelDescription

_INTERRUPT_PATIENCE_S = 0.2


class Background(Protocol):
    @property
    def lab(self) -> object: ...

    def release_workers(self, reason: str) -> None:
        """Stop using the workers soon."""

    def join(self) -> None:
        """Wait until it has."""


# Across all labs of this kernel, because they share the hardware and would spoil each other's times.
BACKGROUND: weakref.WeakSet[Background] = weakref.WeakSet()


def pause_background_runners(reason: str, but: Background | None = None) -> None:
    for other in list(BACKGROUND):
        if other is not but:
            other.release_workers(reason)


class WorkerSupervisor:
    hardware: Hardware

    def __init__(self, wanted: Placement) -> None:
        self.wanted = wanted
        self.pool = Pool(wanted)
        self.closed = False
        self.model: ModelDescription | None = None
        self.builder: object = None  # who built the model that the ranks hold
        self.calibration: Link | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def lease(self, say: Callable[[str], None], *, progress: bool = True) -> Iterator[WorkerLease]:
        """Sole use of ready workers. `say` gets what they print."""
        with self._lock:
            self.check_open()
            if self.pool.hardware and (dead := self.pool.dead()):
                say(f"Rank {dead.rank} ended while idle (exit code {dead.exit_code()}); starting new workers.")
                self.replace_pool()
            self.pool.resume()
            lease = WorkerLease(self, say)
            try:
                self.hardware = self.pool.connect(lease.listen, progress=progress)
                self.wanted = replace(self.wanted, world_size=self.hardware.world_size)
                yield lease
            except KeyboardInterrupt:
                lease.wind_down()
                raise
            finally:
                if self.pool.busy or not self.pool.hardware:
                    self.replace_pool()

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("This Lab is closed; make a new one with dplab.Lab().")

    def resize(self, world_size: int) -> None:
        wanted = replace(self.wanted, world_size=world_size)
        with self._lock:
            self.check_open()
            if wanted != self.wanted:
                self.wanted, self.calibration = wanted, None
                self.replace_pool()

    def replace_pool(self) -> None:
        # The new workers import torch while the user reads the error.
        self.pool.close(patience_s=0.2)
        self.model = self.builder = None
        if not self.closed:
            self.pool = Pool(self.wanted)

    def close(self) -> None:
        self.closed = True
        self.pool.stop(patience_s=0.0)
        with self._lock:
            self.pool.close()


class WorkerLease:
    """Sole use of the workers, and the commands that they take."""

    def __init__(self, supervisor: WorkerSupervisor, say: Callable[[str], None]) -> None:
        self.supervisor = supervisor
        self._say = say
        self._on_message: Listener | None = None

    def listen(self, rank: int, message: object) -> None:
        if isinstance(message, Printed):
            self._say(f"[rank {rank}] {message.line}")
        elif self._on_message:
            self._on_message(rank, message)

    def ask(self, command: object, timeout_s: float, on_message: Listener | None = None) -> list[Any]:
        self._on_message = on_message
        return self.supervisor.pool.ask(command, timeout_s, self.listen)

    def wind_down(self) -> None:
        """After an interrupt: keep the workers warm if they stop at once."""
        pool = self.supervisor.pool
        if pool.busy and pool.hardware:
            pool.stop(_INTERRUPT_PATIENCE_S)
            with contextlib.suppress(Abandoned, WorkerError):
                pool.answers(float("inf"), self.listen)

    def replace_workers(self) -> None:
        """After a failure, to go on with the lease."""
        if self.supervisor.pool.is_stopping:
            raise Abandoned
        self.supervisor.replace_pool()
        self.supervisor.pool.connect(self.listen, progress=False)

    def call(self, command: protocol.Call, timeout_s: float) -> list[Any]:
        return [pickle.loads(result) for result in self.ask(command, timeout_s)]

    def inspect(self) -> list[Inspection]:
        return self.ask(protocol.Inspect(), Settings.timeout_s)

    def build(self, workload: protocol.PickledObject | str, settings: Settings, builder: object = None) -> None:
        supervisor = self.supervisor
        settings.shards(supervisor.hardware.world_size)  # refused here, it costs no workers
        supervisor.model = supervisor.builder = None
        models = self.ask(protocol.Build(workload, settings), settings.timeout_s)
        if error := blame.different_models([model.signature for model in models]):
            raise error
        supervisor.model, supervisor.builder = models[0], builder

    def calibrate(self) -> Link:
        hardware = self.supervisor.hardware
        if hardware.world_size == 1:
            raise ValueError(
                "One rank has no link to measure; use Lab(world_size=2), or a preset or nccl-tests output."
            )
        self.supervisor.calibration = self.ask(protocol.Calibrate(), Settings.timeout_s)[0].link(hardware)
        return self.supervisor.calibration

    def collector(self, settings: Settings, window: int | None = None) -> Collector:
        supervisor = self.supervisor
        assert supervisor.model
        notes = (*supervisor.pool.caveats, *supervisor.model.notes)
        facts = supervisor.model.facts(
            supervisor.hardware, settings, calibration=supervisor.calibration, notes=notes, has_loss=True
        )
        return Collector(facts, window)

    def train(
        self,
        collector: Collector,
        on_step: Callable[[], object] = lambda: None,
        after: Collector | None = None,
        eager: bool = False,
        first_step: int = 0,
        untraced_steps: int | None = None,
    ) -> None:
        """Train under the collector's settings; `after` steps that differ only in their cap, with no warm-up."""

        def on_message(rank: int, message: object) -> None:
            if collector.take(rank, message):
                on_step()

        settings = collector.facts.settings
        order = collector.inherit(after) if after else ()
        try:
            self.ask(
                protocol.Train(
                    settings.changed(warmup=0) if order else settings, order, eager, untraced_steps, first_step
                ),
                settings.timeout_s,
                on_message,
            )
        except WorkerError as error:
            error.timeline = collector.timeline()
            raise
