"""The tracer: it marks the phases of each step, and reads all marks afterwards."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dplab.timeline.metadata import Parameter
from dplab.tracing import fingerprints, graphs, torch_private
from dplab.tracing.clocks import HostClock, Timestamp
from dplab.tracing.collectives.timers import Collective
from dplab.tracing.collectives.tracer import CollectiveTracer
from dplab.tracing.patches import DISPATCHER, Patches
from dplab.tracing.progress import RankProgress
from dplab.tracing.records import CollectiveRecord, Phase, StepRecord

# A mark for every gradient costs too much for every traced step, so only one in this many takes them.
GRADIENT_SAMPLING = 8
_GRAPHS = (
    "The job has CUDA graphs that may hold collectives, which cannot be seen. Steps that replay one have no figures "
    "for communication, and a step that is wholly captured is not recorded."
)
_PATIENCE_S, _PATIENCE_STEPS = 1.0, 8  # for a collective that outlives its step, such as a receive


class OpenStep:
    """A step's marks, until they are read. The class holds what most steps leave as it is."""

    provisional = False
    complete = True  # nothing ran that could not be seen
    samples = tokens = peak_bytes = 0
    gradients: list[Timestamp] | None = None
    losses: tuple[Tensor | float, ...] = ()
    batch: Sequence[fingerprints.Sample] = ()
    weights: Sequence[fingerprints.Sample] = ()
    norms: Tensor | None = None
    tables: Sequence[tuple[int, Tensor]] = ()  # whose lookups are still to be noted, each with its number
    table_uses: Sequence[graphs.TableUses] = ()

    def __init__(self, number: int, traced: bool, phase: tuple[str, Timestamp, float]) -> None:
        """A phase has its name, its mark, and the host's time when that was taken."""
        self.number, self.traced, self.phases = number, traced, [phase]
        self.collectives: list[Collective] = []
        self.blocked: list[tuple[Timestamp, Timestamp]] = []


class Observer:
    """Looks at a step's tensors as it goes."""

    def on_phase(self, phase: str) -> None:
        """Just before it begins."""

    def on_bucket(self, bucket: Tensor) -> None:
        """Just before it is sent."""


def _raise(error: Exception) -> None:
    raise error


class StepTracer:
    """Nothing here waits for the device inside a step. A step is read once the device has passed its end.

    Outside `attached` and between steps it is off, and only tells `progress` the phase.
    """

    step: OpenStep

    def __init__(
        self,
        clock: HostClock,
        device: torch.device,
        progress: RankProgress | None = None,
        on_fault: Callable[[Exception], None] = _raise,
    ) -> None:
        self.clock, self.on_fault = clock, on_fault
        self._watched = progress is not None
        self.progress = progress or RankProgress.private()
        self.in_step = self.capturing = False
        self.phase = "report"
        self.thread = threading.get_ident()
        self.observers: list[Observer] = []
        self.blind_spots: dict[str, None] = {}
        """Why it could not see everything."""
        self.collectives = CollectiveTracer(self, device)
        self.reading = threading.RLock()
        self._on_gpu = device.type == "cuda"
        self._listening = self._resume = self._stopped = self._hears_streams = False
        self.captured_collective = False
        self._plain_graphs = weakref.WeakSet[Any]()  # seen to hold no collective
        self._boundary: tuple[Timestamp, float] | None = None
        self._unread: deque[OpenStep] = deque()
        self._read_at = 0.0

    @contextmanager
    def attached(self, *, side_streams: bool = False) -> Iterator[Patches]:
        """`side_streams`: compute waits for streams that communicate, as under FSDP."""
        patches = Patches()
        try:
            patches.listen_to_python(self.collectives)
            if self._on_gpu:
                patches.listen_to_graphs(self._on_capture, self._on_replay)
            if side_streams:
                self.listen_to_streams(patches)
            yield patches
        finally:
            self.in_step = self._listening = self._hears_streams = False
            patches.close()

    def listen_to_streams(self, patches: Patches) -> None:
        if self._on_gpu and not self._hears_streams:
            self._hears_streams = True
            patches.listen_to_streams(self.collectives.on_stream_wait)

    def stop(self) -> None:
        """From any thread: from now on, every patch only passes its call on."""
        self._stopped, self.in_step = True, False

    def guarded[Result](self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return function(*arguments)
        except Exception as error:
            self.on_fault(error)
            return None

    def cannot_see(self, reason: str) -> None:
        self.blind_spots[reason] = None
        if self.in_step:
            self.step.complete = False

    def _on_capture(self, graph: Any, capturing: bool) -> None:
        """An event would become part of the graph, and reading one from any thread would break the capture."""
        if capturing == self.capturing:
            return
        self.capturing = capturing
        DISPATCHER.listen(self.collectives, capturing or self._listening)
        if capturing:
            self.reading.acquire()
            self._resume, self.in_step, self.captured_collective = self.in_step, False, False
            return
        self.in_step = self._resume and not self._stopped
        self.reading.release()
        if self.captured_collective:
            self.cannot_see(_GRAPHS)
        else:
            self._plain_graphs.add(graph)

    def _on_replay(self, graph: Any) -> None:
        if graph not in self._plain_graphs:
            self.cannot_see(_GRAPHS)

    def begin_step(self, number: int, *, traced: bool = True, phase: str = "report") -> None:
        if traced != self._listening:
            DISPATCHER.listen(self.collectives, traced)
            self._listening = traced
        # A step starts where the last one ended, so that the time spent on reporting is not hidden.
        self.step = OpenStep(number, traced, (phase, *(self._boundary or (self.clock.mark(), time.perf_counter()))))
        self.phase, self.in_step, self.thread = phase, not self._stopped, threading.get_ident()

    def enter(self, phase: str) -> None:
        if self._watched:
            for observer in self.observers:
                observer.on_phase(phase)
            self.progress.enter(phase)
        if self.in_step:
            self.step.phases.append((phase, self.clock.mark(), time.perf_counter()))
            self.phase = phase
            if phase == "backward":
                self.collectives.begin_backward()

    def names(self, first: int = 0, end: int | None = None) -> list[str]:
        return [phase[0] for phase in self.step.phases[first:end]]

    def count_phases(self) -> int:
        return len(self.step.phases)

    def merge_phases(self, first: int, end: int, name: str) -> None:
        """Those from `first` up to `end` become one, of that name."""
        phases = self.step.phases
        phases[first:end] = [(name, *phases[first][1:])]
        self.phase = phases[-1][0]
        for collective in reversed(self.step.collectives) if end - first > 1 else ():
            if collective.phase <= first:
                break
            collective.phase = max(collective.phase - (end - first - 1), first)

    def note_batch(self, batch: Any) -> None:
        if self.in_step and self.step.traced:
            self.step.batch = fingerprints.sample_batch(batch)

    def note_loss(self, loss: Tensor, samples: int) -> None:
        if self.in_step:  # from a GPU it lands in pinned memory, valid once the step has ended there
            self.step.losses += (loss.item() if loss.is_cpu else loss.detach().to("cpu", non_blocking=True),)
            self.step.samples += samples
            if self.step.tables:
                self.step.table_uses, self.step.tables = graphs.uses_of_tables(loss, self.step.tables), ()

    def note_lookups(self, parameters: Sequence[Tensor], described: Sequence[Parameter]) -> None:
        """Of this step's next loss. It walks the graph, so once in a run is enough."""
        self.step.tables = [(index, own) for index, own in enumerate(parameters) if described[index].table]

    def end_step(self) -> None:
        self.enter("report")
        self._boundary = self.step.phases[-1][1:]
        self._unread.append(self.step)
        self.collectives.end_step()
        self.in_step = False

    def wait_for_device(self) -> None:
        """Until it has passed the end of the last step."""
        if self._boundary:
            self.clock.wait(self._boundary[0])

    def restart(self) -> None:
        """Let the next step start when it begins, and not where the last one ended."""
        self._boundary = None

    @contextmanager
    def marking_gradients(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Mark each gradient in this step. Unlike hooks on autograd's nodes, a tensor's can be removed whole."""
        marks: list[Timestamp] = [None] * len(parameters)
        self.step.gradients = marks

        def on_gradient(index: int, _: object) -> None:
            if self.in_step:
                marks[index] = self.guarded(self.clock.mark)

        torch_private.never_compile(on_gradient, recursive=True)
        trained = [(index, own) for index, own in enumerate(parameters) if own.requires_grad]
        hooks = [
            own.register_hook(torch.utils.hooks.unserializable_hook(partial(on_gradient, i))) for i, own in trained
        ]
        try:
            yield
        finally:
            for hook, (_, parameter) in zip(hooks, trained, strict=True):
                hook.remove()
                torch_private.drop_unused_hook(parameter)

    def seconds_since_reading(self) -> float:
        return time.perf_counter() - self._read_at

    def finished_steps(self, *, wait: bool = False) -> list[StepRecord]:
        """From any thread."""
        records, clock, deadline = [], self.clock, float("inf")
        with self.reading:
            self._read_at = time.perf_counter()
            clock.align()
            while self._unread:
                step = self._unread[0]
                if wait:
                    clock.wait(step.phases[-1][1])
                    deadline = time.perf_counter() + _PATIENCE_S
                if not clock.passed(step.phases[-1][1]):
                    break
                # A collective's end is marked on another stream, and a user's loop may leave one running for good.
                while (running := self._still_running(step)) and wait and time.perf_counter() < deadline:
                    time.sleep(1e-3)
                later = self._unread[_PATIENCE_STEPS] if len(self._unread) > _PATIENCE_STEPS else None
                if running and not (wait or (later and clock.passed(later.phases[-1][1]))):
                    break
                for collective in running:
                    collective.end, step.complete = None, False
                records.append(self._read(self._unread.popleft()))
        return records

    def _still_running(self, step: OpenStep) -> list[Collective]:
        return [own for own in step.collectives if own.end is not None and not self.clock.passed(own.end)]

    def _read(self, step: OpenStep) -> StepRecord:
        clock, used = self.clock, {}

        def read(mark: Timestamp) -> Any:
            if mark is None or type(mark) is float:
                return mark
            used[id(mark)] = mark
            return clock.read(mark)

        *opening, (last, boundary, ended_s) = step.phases  # the next step still needs the boundary
        phases = [Phase(name, read(mark), host_s) for name, mark, host_s in opening]
        phases.append(Phase(last, clock.read(boundary), ended_s))
        collectives = [
            CollectiveRecord(
                kind=own.kind,
                phase=own.phase,
                nbytes=own.nbytes,
                bucket=own.bucket,
                full_s=read(own.full),
                ready_s=read(own.ready),
                start_s=own.start,
                end_s=read(own.end),
                group=own.group,
                dtype=own.dtype,
                purpose=own.purpose,
                peer=own.peer,
                blocks_host=own.blocks_host,
                at_once=own.at_once,
                site=own.site,
            )
            for own in step.collectives
        ]
        record = StepRecord(
            step=step.number,
            traced=step.traced and step.complete,
            phases=phases,
            collectives=collectives,
            blocked=[(read(before), read(after)) for before, after in step.blocked],
            gradients=step.gradients and [read(mark) for mark in step.gradients],
            loss=sum(map(float, step.losses)) / len(step.losses) if step.losses else torch.nan,
            samples=step.samples,
            tokens=step.tokens,
            has_loss=bool(step.losses),
            on_gpu=self._on_gpu,
            peak_bytes=step.peak_bytes,
            provisional=step.provisional,
            overrun_s=sum(collective.overrun_s for collective in step.collectives),
            clock_error_s=clock.error_s,
            norms=(torch.nan, torch.nan) if step.norms is None else tuple(step.norms.tolist()),
            batch_hash=fingerprints.checksum(step.batch),
            lookups=[own.counted() for own in step.table_uses],
            weights_hash=fingerprints.checksum(step.weights),
        )
        if used:
            clock.release(list(used.values()))
        return record
