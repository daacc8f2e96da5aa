"""What a strategy needs to talk to its peers, beyond torch.distributed's own functions."""

import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from dplab.tracing.tracer import StepTracer
from dplab.training.futures import FutureWork, promise

Message = tuple[Tensor, int]  # and the peer's rank


class CommContext:
    def __init__(self, tracer: StepTracer, device: torch.device) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.tracer = tracer
        self.device = device
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def in_background(self, bucket: Tensor, reduce: Callable[[], object]) -> dist.Work:
        """Reduce a bucket by several blocking steps while backward goes on. Buckets take turns."""
        if not self._thread:
            self._stream = torch.cuda.Stream() if self.device.type == "cuda" else None
            self._thread = threading.Thread(target=self._serve, name="dplab-comm", daemon=True)
            self._thread.start()
        ready = self.tracer.collectives.bucket_is_full(bucket)
        fulfil, future = promise(self.device)

        def task() -> None:
            if self._stream:
                self._stream.wait_event(ready.full)
            with (
                torch.cuda.stream(self._stream) if self._stream else nullcontext(),
                self.tracer.collectives.carrying(ready),
            ):
                fulfil(lambda: (reduce(), bucket)[1])

        self._tasks.put(task)
        return FutureWork(future, self.tracer.collectives.blocking)

    def hop(self, *, send: Message | None = None, receive: Message | None = None) -> None:
        """Send and receive at once. Every rank calls this for every hop, even one in which it has no part."""
        staged = self.device.type == "cuda" and dist.get_backend() == "gloo"  # gloo sends host memory only
        operations = [
            dist.P2POp(operation, message[0].cpu() if staged else message[0], message[1])
            for operation, message in ((dist.isend, send), (dist.irecv, receive))
            if message and message[0].numel()
        ]

        def exchange() -> None:
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait()

        tensors = [message[0] for message in (send, receive) if message]
        self.tracer.collectives.hop("send" if send else "recv", tensors, dist.get_backend(), exchange)
        if staged and receive and receive[0].numel():
            receive[0].copy_(operations[-1].tensor)

    def close(self) -> None:
        if self._thread:
            self._tasks.put(None)
            self._thread.join()

    def _serve(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        with torch.no_grad():
            while task := self._tasks.get():
                task()
                del task
