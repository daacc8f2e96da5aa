"""One worker process and its pipes."""

import codecs
import contextlib
import fcntl
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import NamedTuple

import psutil

from dplab.runtime.protocol import SERIAL_BYTES
from dplab.runtime.shared_state import nameless_file

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
_QUIET_S = 1.0
_LONGEST_LINE = 2**16


class Printed(NamedTuple):
    line: str


class Gone(NamedTuple):
    """The process has closed its pipe."""


Events = queue.SimpleQueue[tuple[int, object]]


class WorkerProcess:
    """Threads do all reading and writing, so that neither an interrupt nor a stuck rank can tear a message."""

    def __init__(self, rank: int, events: Events, shared_fds: tuple[int, int], variables: dict[str, str]) -> None:
        self.rank = rank
        self._events = events
        self._pipe, far_end = Pipe()
        # Steps come on a pipe of their own, which wakes nobody: waking the controller would cost CPU ranks time.
        self._quiet_pipe, quiet_end = Pipe(duplex=False)
        self._receiving = threading.RLock()
        self._early: dict[int, bytes] = {}  # replies that have overtaken others, by number
        self._passed_on = 0
        self._stack = nameless_file()
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb", buffering=0)
        fds = (far_end.fileno(), quiet_end.fileno(), self._stack.fileno(), *shared_fds)
        environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        environment |= _LOOPBACK_ONLY | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # A session of its own, because a kernel interrupt signals the controller's whole process group.
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "dplab.runtime.worker", *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(*fds, watched),
            env=environment,
            start_new_session=True,
        )
        self.pid = self._process.pid
        _kill_group_when_closed(watched, self.pid)
        os.close(watched)
        far_end.close()
        quiet_end.close()
        _LIVING.add(self)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name=f"dplab-to-{rank}", daemon=True)
        self._reader = threading.Thread(target=self._read, name=f"dplab-from-{rank}", daemon=True)
        self._writer.start()
        self._reader.start()

    def send(self, pickled: bytes) -> None:
        self._outbox.put(pickled)

    def exit_code(self, patience_s: float = 0.0) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(patience_s)
        return None

    def is_stopped(self) -> bool:
        return self.exit_code() is None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def stack(self) -> str:
        """faulthandler's dump: of this moment if the process lives, else of its crash, if any."""
        earlier = 0
        if self.exit_code() is None:
            earlier = os.fstat(self._stack.fileno()).st_size
            self._process.send_signal(signal.SIGUSR1)
            self._process.send_signal(signal.SIGCONT)
            for _ in range(25):
                written = os.fstat(self._stack.fileno()).st_size
                time.sleep(0.02)
                if earlier < written == os.fstat(self._stack.fileno()).st_size:
                    break
        return os.pread(self._stack.fileno(), 2**20, earlier).decode(errors="replace")

    def kill(self) -> None:
        if self.exit_code() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._lifeline.close()
        self._stack.close()
        self._outbox.put(None)

    def join(self, patience_s: float) -> None:
        self.exit_code(patience_s)
        if threading.current_thread() is not self._reader:  # a dropped Lab is collected on any thread
            self._reader.join(0.5)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (pickled := self._outbox.get()) is not None:
                self._pipe.send_bytes(pickled)
                del pickled

    def drain(self) -> None:
        with self._receiving, contextlib.suppress(EOFError, OSError):
            while self._quiet_pipe.poll():
                self._pass_on_in_order(self._quiet_pipe.recv_bytes())

    def _pass_on_in_order(self, reply: bytes) -> None:
        with self._receiving:
            self._early[int.from_bytes(reply[-SERIAL_BYTES:])] = reply
            while self._passed_on in self._early:
                self._events.put((self.rank, pickle.loads(self._early.pop(self._passed_on))))
                self._passed_on += 1

    def _read(self) -> None:
        output = self._process.stdout
        assert output
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        sources, unfinished = [self._pipe.fileno(), output.fileno()], ""
        with contextlib.suppress(EOFError, OSError):
            while True:
                ready = wait(sources, _QUIET_S)
                self.drain()
                if not ready:
                    continue
                # Output first, so that what a rank printed is not overtaken by its reply.
                if output.fileno() in ready:
                    if not (chunk := os.read(output.fileno(), 2**16)):
                        sources.pop()
                    *lines, unfinished = (unfinished + decoder.decode(chunk)).split("\n")
                    for line in lines:
                        self._events.put((self.rank, Printed(line)))
                    replied = False
                else:
                    replied = True
                if unfinished and (replied or len(unfinished) > _LONGEST_LINE):
                    self._events.put((self.rank, Printed(unfinished)))
                    unfinished = ""
                if replied:
                    self._pass_on_in_order(self._pipe.recv_bytes())
        self.drain()
        self._events.put((self.rank, Gone()))
        self._quiet_pipe.close()
        self._writer.join()
        self._pipe.close()
        output.close()
        self._process.wait()


def _kill_group_when_closed(read_end: int, group: int) -> None:
    """Have Linux itself kill the process group once nobody holds the pipe's other end.

    That works when the controller is killed, and when the worker is stopped or stuck with the GIL held.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


_LIVING: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()


def _let_go_after_fork() -> None:
    # A fork of the controller, such as a DataLoader worker, must not keep the ranks alive.
    for worker in _LIVING:
        worker._lifeline.close()


os.register_at_fork(after_in_child=_let_go_after_fork)
