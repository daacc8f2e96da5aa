"""A model of CUDA's streams, events and futures that raises where real CUDA would race in silence."""

import contextlib
import time
import types

import torch


class Race(AssertionError):
    pass


class Gpu:
    """Each stream knows when it will be free, and which kernels are ordered before its next one."""

    def __init__(self):
        self.epoch = time.perf_counter()
        self.passed_ms = 0.0  # how far the device has come; the test moves it
        self.host_waits = 0
        self.events_made = 0
        self.current = self.compute = self.Stream()
        self.nccl = self.Stream()
        self._last_use = {}

    def Stream(self, device=None, priority=0):
        stream = types.SimpleNamespace(free_ms=0.0, after=frozenset(), identity=object())

        def wait_event(event):
            stream.free_ms, stream.after = max(stream.free_ms, event.at_ms), stream.after | event.after

        stream.wait_event = wait_event
        return stream

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def set_stream(self, stream):
        self.current = stream

    def current_stream(self, device=None):
        return self.current

    def Event(self, device=None, enable_timing=False):
        gpu = self
        gpu.events_made += enable_timing

        class Event:
            def record(self, stream=None):
                stream = stream or gpu.current
                self.at_ms, self.after = max(stream.free_ms, gpu.passed_ms), stream.after

            def query(self):
                return self.at_ms <= gpu.passed_ms

            def synchronize(self):
                gpu.host_waits += 1
                gpu.passed_ms = max(gpu.passed_ms, self.at_ms)

            def elapsed_time(self, other):
                if not (enable_timing and self.query() and other.query()):
                    raise Race("read an event that has not finished")
                return other.at_ms - self.at_ms

        return Event()

    def kernel(self, ms, tensor=None, stream=None):
        stream = stream or self.current
        if tensor is not None:
            if self._last_use.get(id(tensor), stream.after) - stream.after:
                raise Race("a kernel uses a tensor without waiting for the last one that did")
            stream.after = self._last_use[id(tensor)] = stream.after | {object()}
        stream.free_ms = max(stream.free_ms, self.passed_ms) + ms

    def _here(self):
        event = self.Event()
        event.record()
        return event

    def all_reduce(self, tensor, ms):
        """As ProcessGroupNCCL does it: on its own stream, which first waits for the caller's."""
        self.nccl.wait_event(self._here())
        self.kernel(ms, tensor, self.nccl)
        with self.stream(self.nccl):
            done = self._here()
        work = types.SimpleNamespace(wait=lambda: self.current.wait_event(done))
        work.get_future = lambda: work
        return work

    def Future(self, devices=None):
        future = types.SimpleNamespace(done=lambda: True)  # on the host, as soon as it is enqueued

        def set_result(value):
            done = self._here()
            future.wait = lambda: (devices and self.current.wait_event(done), value)[1]

        future.set_result = set_result
        return future

    def install(self, monkeypatch):
        for name in ("Stream", "stream", "set_stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.accelerator, "current_stream", self.current_stream)
        monkeypatch.setattr(torch, "Event", self.Event)
        monkeypatch.setattr(torch.futures, "Future", self.Future)
