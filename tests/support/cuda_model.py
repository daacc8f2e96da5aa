"""A model of CUDA's streams, events and graphs, and of NCCL's groups, that raises where they would race."""

import contextlib
import time
import types

import torch

from dplab.tracing.patches import Call, Signature


class Race(AssertionError):
    pass


class Gpu:
    """Each stream knows when it will be free, and which kernels are ordered before its next one."""

    def __init__(self):
        self.epoch = time.perf_counter()
        self.passed_ms = 0.0  # how far the device has come; the test moves it
        self.host_waits = 0
        self.events_made = 0
        self.blocking_wait = False  # TORCH_NCCL_BLOCKING_WAIT=1
        self.one_connection = False  # CUDA_DEVICE_MAX_CONNECTIONS=1: all streams share one queue
        self.capturing = False
        self.current = self.compute = self.Stream()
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
                if enable_timing and gpu.capturing:
                    raise Race("a timing event became part of a graph")
                stream = stream or gpu.current
                self.at_ms, self.after = max(stream.free_ms, gpu.passed_ms), stream.after
                if enable_timing and gpu.one_connection:
                    gpu.compute.free_ms = max(gpu.compute.free_ms, self.at_ms)

            def query(self):
                if gpu.capturing:
                    raise Race("a query broke the capture")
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

    def here(self, stream=None):
        event = self.Event()
        event.record(stream)
        return event

    def install(self, monkeypatch):
        gpu = self

        class Graph:
            def capture_begin(self):
                gpu.capturing = True

            def capture_end(self):
                gpu.capturing = False

            def replay(self):
                gpu.kernel(5)

        for name in ("Stream", "stream", "set_stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.accelerator, "current_stream", self.current_stream)
        monkeypatch.setattr(torch, "Event", self.Event)


class Group:
    """As ProcessGroupNCCL: an asynchronous call runs on its own stream, and a synchronous one on the caller's."""

    _device_types = (torch.device("cuda"),)

    def __init__(self, gpu, tracer, name="0", backend="nccl"):
        self._gpu, self._listener, self.group_name, self._backend = gpu, tracer.collectives, name, backend
        self._stream, self._batch = gpu.Stream(), None
        self.streams = []  # that its kernels ran on

    def size(self):
        return 2

    def _get_backend(self, device):
        return types.SimpleNamespace(name=lambda: self._backend)

    def call(self, kind, tensor, ms, *, synchronous=False):
        call = Call(Signature(kind, 0), self, ([tensor], types.SimpleNamespace(asyncOp=not synchronous)), False)
        return self._listener.on_call(call, lambda: self._launch([(tensor, ms)], synchronous))

    def wait(self, work):
        self._listener.on_wait(work, work.wait)

    @contextlib.contextmanager
    def coalescing(self):
        self._listener.on_coalesced(self, True, lambda: setattr(self, "_batch", []))
        yield
        batch, self._batch = self._batch, None
        work = self._launch(batch, False)
        del work.get_future  # torch's may be null
        self.wait(self._listener.on_coalesced(self, False, lambda: work))

    def _launch(self, kernels, synchronous):
        gpu = self._gpu
        if self._batch is not None:
            self._batch += kernels
            return None
        if self._backend == "gloo":
            return types.SimpleNamespace(wait=lambda: time.sleep(kernels[0][1] / 1e3))
        self.streams.append(stream := gpu.current if synchronous else self._stream)
        stream.wait_event(gpu.here())
        for tensor, ms in kernels:
            gpu.kernel(ms, tensor, stream)
        done = gpu.here(stream)
        future = types.SimpleNamespace(wait=lambda: gpu.current.wait_event(done))

        def wait():
            future.wait()
            if gpu.blocking_wait:
                done.synchronize()

        return (
            None
            if synchronous
            else types.SimpleNamespace(wait=wait, get_future=lambda: future, is_completed=done.query)
        )
