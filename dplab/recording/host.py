"""What the host does within the phases: garbage collection, compilation, and the lines where its time goes."""

import gc
import linecache
import re
import sys
import threading
import time
from collections import deque
from types import FrameType

from dplab.tracing import torch_private
from dplab.tracing.patches import Patches
from dplab.tracing.records import HostEvent
from dplab.tracing.sites import site_of

SAMPLE_EVERY_S = 0.05
_LEAST_COLLECTION_MS = 0.2
_MOST_EVENTS = 1_000_000  # that await their step's end
_SYNCHRONISES = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(|_cuda_synchronize")


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


class HostWatcher:
    def __init__(self, patches: Patches) -> None:
        self._events: deque[HostEvent] = deque(maxlen=_MOST_EVENTS)
        self._thread = threading.get_ident()
        self._collecting_since = self._compiling_since = 0.0
        self.compiled = False
        for callback in (self._on_collection, self._on_compilation):
            torch_private.never_compile(callback, recursive=True)
        gc.callbacks.append(self._on_collection)
        patches.on_close(lambda: gc.callbacks.remove(self._on_collection))
        patches.listen_to_compiler(self._on_compilation)

    def _on_collection(self, phase: str, _: object) -> None:
        now = time.perf_counter()
        if phase == "start":
            self._collecting_since = now
        elif (ms := (now - self._collecting_since) * 1e3) > _LEAST_COLLECTION_MS and not self._compiling_since:
            caller = sys._getframe().f_back
            asked = caller and "collect(" in _line(caller)  # else Python chose the moment
            self._events.append(HostEvent(self._collecting_since, "gc", ms, site_of(caller) if asked else ""))

    def _on_compilation(self, name: str, starts: bool) -> None:
        now, since = time.perf_counter(), self._compiling_since
        self.compiled, self._compiling_since = True, now * starts
        if since and not starts:
            self._events.append(HostEvent(since, "compile", (now - since) * 1e3, name))

    def sample(self, *, on_gpu: bool) -> None:
        """From another thread."""
        now, frame = time.perf_counter(), sys._current_frames().get(self._thread)
        site = site_of(frame)
        if frame and site:
            kind = "sync" if on_gpu and _SYNCHRONISES.search(_line(frame)) else "sample"
            self._events.append(HostEvent(now, kind, SAMPLE_EVERY_S * 1e3, site))

    def take(self, until_s: float) -> list[HostEvent]:
        taken = []
        while self._events and self._events[0].at_s < until_s:
            taken.append(self._events.popleft())
        return taken
