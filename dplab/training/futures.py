"""Work that the lab itself completes: on an emulated link, or by a ring written in Python."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Future = torch.futures.Future[Any]


def promise(device: torch.device) -> tuple[Callable[[Callable[[], Any]], None], Future]:
    """A future, and the function by which another thread completes it with the outcome of a call."""
    inner: Future = torch.futures.Future(devices=[device] if device.type == "cuda" else None)

    def fulfil(produce: Callable[[], Any]) -> None:
        try:
            inner.set_result(produce())
        except Exception as error:
            inner.set_exception(error)

    # An exception set on a Python future is only a value to C++; `then` makes it a real error.
    return fulfil, inner.then(lambda _: inner.value())


class FutureWork(dist.Work):
    """`blocking(wait)` times a wait that holds the host."""

    def __init__(self, future: Future, blocking: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._future, self._blocking = future, blocking

    def get_future(self) -> Future:
        return self._future

    def is_completed(self) -> bool:
        return self._future.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._blocking(self._future.wait)
        return True
