"""One generation of worker processes: started together, asked together, ended together."""

import contextlib
import os
import pickle
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from dplab.errors import Abandoned
from dplab.progress import progress_bar
from dplab.runtime import protocol
from dplab.runtime.controller import blame, placement
from dplab.runtime.controller.process import Events, Gone, Printed, WorkerProcess
from dplab.runtime.shared_state import SharedState, nameless_file
from dplab.timeline.metadata import Hardware
from dplab.tracing.progress import Position

Listener = Callable[[int, Any], None]

_TICK_S = 0.25
_DEATH_NOTICE_S = 0.1  # a dead rank's peers may report their follow-on errors before its death is seen
_SLOWEST_IMPORT_S = 300.0
SLOWEST_CONNECTION_S = 60.0


class Pool:
    def __init__(self, wanted: placement.Placement) -> None:
        self._wanted = wanted
        self._owner = os.getpid()
        self._events: Events = queue.SimpleQueue()
        self._shared = SharedState()
        self._store = nameless_file()
        self._stopping = False
        self._give_up_at = float("inf")
        self._answers: dict[int, Any] = {}
        self._last_output: deque[tuple[int, str]] = deque(maxlen=40)
        self.busy = False
        self.hardware: Hardware | None = None
        self.caveats: list[str] = []
        self.workers: list[WorkerProcess] = []
        # The first workers count the GPUs, so that the controller needs neither torch nor a CUDA context.
        self._grow(wanted.world_size or placement.FEWEST_BY_DEFAULT)

    def _grow(self, size: int) -> None:
        shared = (self._shared.file.fileno(), self._store.fileno())
        variables = {"OMP_NUM_THREADS": str(placement.threads_each(size))}
        if self._wanted.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""  # parts of torch use any GPU that they see
        for rank in range(len(self.workers), size):
            self.workers.append(WorkerProcess(rank, self._events, shared, variables))

    def connect(self, listen: Listener, *, progress: bool) -> Hardware:
        """Wait until every rank has imported torch and joined the process group."""
        if self.hardware:
            return self.hardware
        with progress_bar(total=2 * len(self.workers), desc="Starting ranks", shown=progress) as bar:

            def count(rank: int, message: object) -> None:
                bar.update(isinstance(message, protocol.Done))
                listen(rank, message)

            machine = self.ask(protocol.Survey(), _SLOWEST_IMPORT_S, count)[0]
            joins = self._wanted.joins(machine.gpus)
            bar.total = len(joins) + len(self.workers)
            self._grow(len(joins))
            self.ask(protocol.Survey(), _SLOWEST_IMPORT_S, listen)  # the new ones import torch, which is no hang
            names = self._ask_each([pickle.dumps(join) for join in joins], SLOWEST_CONNECTION_S, count)
        first = joins[0]
        self.caveats = placement.caveats(first)
        device, name = "cpu" if first.gpu is None else "cuda", " and ".join(dict.fromkeys(names))
        self.hardware = Hardware(len(joins), device, first.backend, name, machine.torch_version, first.shared_gpu)
        return self.hardware

    def ask(self, command: object, timeout_s: float, listen: Listener) -> list[Any]:
        """Every rank's answer. After any exception but an interrupt, the pool is of no further use."""
        return self._ask_each([pickle.dumps(command)] * len(self.workers), timeout_s, listen)

    def _ask_each(self, commands: Sequence[bytes], timeout_s: float, listen: Listener) -> list[Any]:
        self.busy = True
        self._answers = {}
        self._last_output.clear()
        self._shared.reset()
        if self._stopping:
            self._shared.ask_to_stop()
        for worker, command in zip(self.workers, commands, strict=True):
            worker.send(command)
        return self.answers(timeout_s, listen)

    def stop(self, patience_s: float = float("inf")) -> None:
        """From any thread: end training after the current step, and give up on it after `patience_s`."""
        self._stopping = True
        self._shared.ask_to_stop()
        self._give_up_at = min(self._give_up_at, time.monotonic() + patience_s)

    @property
    def is_stopping(self) -> bool:
        return self._stopping

    def resume(self) -> None:
        self._stopping = False
        self._give_up_at = float("inf")

    def answers(self, timeout_s: float, listen: Listener) -> list[Any]:
        seen, moved_at, checked_at = b"", time.monotonic(), time.monotonic()
        while len(self._answers) < len(self.workers):
            try:
                rank, message = self._events.get(timeout=_TICK_S)
            except queue.Empty:
                pass
            else:
                self._take(rank, message, listen)
            if (now := time.monotonic()) - checked_at < _TICK_S:
                continue
            checked_at = now
            if now > self._give_up_at:
                self._last_words(listen)
                raise Abandoned
            # A child that a rank forked keeps the pipe open, so a death can come without Gone.
            if self._events.empty() and (dead := self.dead()):
                raise self._failure(dead.rank, Gone(), listen)
            if (shared := self._shared.snapshot()) != seen:
                seen, moved_at = shared, now
            elif now - moved_at > timeout_s:
                self._raise_if_hung(now - moved_at, timeout_s, listen)
        self.busy = False
        results, self._answers = [self._answers[worker.rank] for worker in self.workers], {}
        return results

    def _take(self, rank: int, message: object, listen: Listener) -> None:
        match message:
            case protocol.Failed() | Gone():
                raise self._failure(rank, message, listen)
            case Printed(line):
                self._last_output.append((rank, line))
            case protocol.Done(result):
                self._answers[rank] = result
        listen(rank, message)

    def _last_words(self, listen: Listener) -> list[int]:
        """Take in what the ranks have already said, finished steps above all. Returns the ranks that are gone."""
        for worker in self.workers:
            worker.drain()
        gone, deadline = [], time.monotonic() + _DEATH_NOTICE_S
        with contextlib.suppress(queue.Empty):
            while (remaining := deadline - time.monotonic()) > -_DEATH_NOTICE_S:
                rank, message = self._events.get(timeout=max(remaining, 0))
                if isinstance(message, Gone):
                    gone.append(rank)
                elif not isinstance(message, protocol.Failed):
                    self._take(rank, message, listen)
        return gone

    def _failure(self, rank: int, first: protocol.Failed | Gone, listen: Listener) -> Exception:
        gone = self._last_words(listen)
        dead = self.workers[rank] if isinstance(first, Gone) else self.workers[gone[0]] if gone else self.dead()
        if dead:
            output = [line for own, line in self._last_output if own == dead.rank]
            return blame.died(dead, self._position(dead.rank), output[-10:])
        assert isinstance(first, protocol.Failed)
        return blame.raised(rank, first, self._position(rank))

    def _raise_if_hung(self, still_s: float, timeout_s: float, listen: Listener) -> None:
        positions = [self._position(worker.rank) for worker in self.workers]
        waiting = [worker for worker in self.workers if worker.rank not in self._answers]
        # Importing the user's libraries can take long, and a short timeout_s is not meant for that.
        importing = any(positions[w.rank].phase == "loading" and not w.is_stopped() for w in waiting)
        if waiting and (not importing or still_s > _SLOWEST_IMPORT_S):
            self._last_words(listen)
            raise blame.hung(waiting, positions, timeout_s)

    def _position(self, rank: int) -> Position:
        return self._shared.progress(rank).position()

    def dead(self) -> WorkerProcess | None:
        return next((worker for worker in self.workers if worker.exit_code() is not None), None)

    def close(self, patience_s: float = 2.5) -> None:
        if os.getpid() != self._owner:  # a fork of the controller is exiting
            return
        for worker in self.workers:
            worker.kill()
        deadline = time.monotonic() + patience_s
        for worker in self.workers:
            worker.join(max(0.0, deadline - time.monotonic()))
        self._shared.file.close()
        self._store.close()
