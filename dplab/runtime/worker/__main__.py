"""A worker process. The controller starts it with five inherited file descriptors."""

import faulthandler
import os
import signal
import sys
from multiprocessing.connection import Connection


def main(pipe_fd: int, quiet_fd: int, stack_fd: int, shared_fd: int, store_fd: int) -> None:
    # These write the Python stack even when the interpreter is stuck or has crashed.
    faulthandler.enable(stack_fd)
    faulthandler.register(signal.SIGUSR1, stack_fd)
    from dplab.runtime.shared_state import SharedState
    from dplab.runtime.worker.server import Server

    Server(Connection(pipe_fd), Connection(quiet_fd), SharedState(shared_fd), store_fd).serve()
    os._exit(0)  # an orderly shutdown of the process group could wait for peers that are gone


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
