"""A slower link under real training: the data moves as always, and its completion is held back."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from dplab.core.link import Link
from dplab.worker.lanes import Collective, Future, Launch, promise
from dplab.worker.seat import Seat

_PULSE_S = 0.05
_POLL_S = 1e-4


class EmulatedLane:
    """Carries one collective at a time, each from the moment when the last rank joins it.

    The hold is on the host, for NCCL too: a kernel that spins would follow the GPU's changing clock rate.
    """

    def __init__(self, seat: Seat, link: Link) -> None:
        self._real = seat.lane
        self.holds_the_host = seat.lane.holds_the_host
        self.at_once = 1
        self._link = link
        self._clock = seat.clock
        self._device = seat.device
        self._row = seat.row
        self._rows = [seat.board.row(rank) for rank in range(seat.world_size)]
        self._serial = 0
        self._link_free = 0.0
        self._last_end = 0.0
        self._held: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="dplab-link", daemon=True)
        self._thread.start()

    def run(self, collective: Collective, tensors: list[torch.Tensor], launch: Launch) -> Future:
        fulfil, held = promise(self._device)
        self._held.put(partial(fulfil, partial(self._hold, collective, self._real.run(collective, tensors, launch))))
        return held

    def watch(self, collective: Collective, launch: Launch, *, last: bool) -> None:
        """The backend's own Work would finish too early."""

    def close(self) -> None:
        self._held.put(None)
        self._thread.join()

    def _serve(self) -> None:
        if self._device.type == "cuda":
            # Waiting for a future makes the current stream wait too, and that must not be compute's.
            torch.cuda.set_stream(torch.cuda.Stream(self._device))
        while hold := self._held.get():
            hold()
            del hold  # or the last bucket would stay allocated

    def _hold(self, collective: Collective, real: Future) -> object:
        clock = self._clock
        clock.wait(collective.ready)
        ready = clock.read(collective.ready)
        self._serial += 1
        self._row.post_join(self._serial, ready)
        result = real.wait()
        clock.wait(collective.end)
        real_end = clock.read(collective.end)

        last_join = self._last_join()
        takes_s = float(self._link.times_ms(collective.kind, collective.nbytes, len(self._rows))) / 1e3
        self._link_free = max(last_join, self._link_free) + takes_s
        while (remaining := self._link_free - time.perf_counter()) > 0:
            time.sleep(min(remaining, _PULSE_S))
            self._row.pulse()

        clock.release([collective.end])
        collective.start = max(ready, self._last_end)
        collective.end = self._last_end = max(self._link_free, real_end, self._last_end)
        collective.overrun_s = collective.end - max(collective.start, last_join) - takes_s
        return result

    def _last_join(self) -> float:
        while True:
            joins = [join for row in self._rows if (join := row.joined(self._serial)) is not None]
            if len(joins) == len(self._rows):
                return max(joins)
            time.sleep(_POLL_S)
