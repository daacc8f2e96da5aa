"""The instrument: it marks the phases and collectives of each step, and reads the marks afterwards."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.autograd.graph import get_gradient_edge

from dplab.core.board import Row
from dplab.core.stamps import Stamps
from dplab.worker.clocks import HostClock, Mark
from dplab.worker.lanes import Collective, Future, Lane, Launch
from dplab.worker.torch_private import sparse_nbytes


@dataclass(slots=True)
class _Step:
    number: int
    provisional: bool
    phases: list[tuple[str, Mark]]
    collectives: list[Collective] = field(default_factory=list)
    blocked: list[tuple[Mark, Mark]] = field(default_factory=list)
    gradients: list[Mark] | None = None
    losses: list[torch.Tensor] = field(default_factory=list)
    samples: int = 0
    peak_bytes: int = 0


class Probe:
    """Nothing here waits for the device inside a step. A step is read once the device has passed its end."""

    def __init__(self, clock: HostClock, lane: Lane, row: Row) -> None:
        self.lane = lane
        self.in_step = False
        self.reduced_elements = 0  # of gradients, in the latest backward
        self._clock = clock
        self._row = row
        self._in_backward = False
        self._boundary: Mark = None
        self._unread: deque[_Step] = deque()

    def begin_step(self, number: int, *, provisional: bool = False) -> None:
        # A step starts where the last one ended, so that the time spent on reporting is not hidden.
        start = self._clock.mark() if self._boundary is None else self._boundary
        self._step = _Step(number, provisional, [("report", start)])
        self._row.begin_step(number)
        self.in_step = True

    def enter(self, phase: str) -> None:
        self._step.phases.append((phase, self._clock.mark()))
        self._row.enter(phase)
        self._in_backward = phase == "backward"
        if self._in_backward:
            self.reduced_elements = 0

    def count(self, loss: torch.Tensor, samples: int) -> None:
        # From a GPU this lands in pinned memory, valid once the step has ended there.
        self._step.losses.append(loss.detach().to("cpu", non_blocking=True))
        self._step.samples += samples

    def end_step(self, peak_bytes: int) -> None:
        self.enter("report")
        self._step.peak_bytes = peak_bytes
        self._boundary = self._step.phases[-1][1]
        self._unread.append(self._step)
        self.in_step = False

    def restart(self) -> None:
        """Let the next step start when it begins, and not where the last one ended."""
        self._boundary = None

    def collective(self, kind: str, tensors: list[torch.Tensor], launch: Launch) -> Future:
        tensor, step = tensors[0], self._step
        # In backward, all that is not gradients is DDP's int32 map of unused parameters.
        gradients = self._in_backward and tensor.dtype is not torch.int32
        if gradients:
            self.reduced_elements += tensor.numel()
        nbytes = sparse_nbytes(tensor) if tensor.is_sparse else tensor.nbytes
        collective = Collective(kind, len(step.phases) - 1, nbytes, gradients, self._clock.mark())
        step.collectives.append(collective)
        self._row.launch(gradients)
        return self.lane.run(collective, tensors, launch)

    def block_on(self, future: Future) -> None:
        before = self._clock.mark()
        future.wait()
        self._step.blocked.append((before, self._clock.mark()))

    @contextmanager
    def marking_gradients(self, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
        """Mark each gradient in this step. These hooks run after DDP's own, and so after its copy."""
        marks: list[Mark] = [None] * len(parameters)
        self._step.gradients = marks

        def on_gradient(index: int, *_: object) -> None:
            marks[index] = self._clock.mark()

        nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        hooks = [node.register_hook(partial(on_gradient, index)) for index, node in enumerate(nodes)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def finished_steps(self, *, wait: bool = False) -> Iterator[Stamps]:
        if wait and self._unread:
            self._clock.wait(self._unread[-1].phases[-1][1])
        self._clock.align()
        while self._unread and self._clock.passed(self._unread[0].phases[-1][1]):
            yield self._read(self._unread.popleft())

    def _read(self, step: _Step) -> Stamps:
        used: list[Mark] = []

        def read(mark: Mark) -> float:
            used.append(mark)
            return self._clock.read(mark)

        def read_any(mark: Mark) -> float | None:
            return None if mark is None else read(mark)

        *phases, (last, boundary) = step.phases  # the next step still needs the boundary
        stamps = Stamps(
            step=step.number,
            phases=[*((name, read(mark)) for name, mark in phases), (last, self._clock.read(boundary))],
            collectives=[
                (c.kind, c.phase, c.nbytes, c.gradients, read(c.ready), read_any(c.start), read(c.end))
                for c in step.collectives
            ],
            blocked=[(read(before), read(after)) for before, after in step.blocked],
            gradients=step.gradients and [read_any(mark) for mark in step.gradients],
            loss=sum(loss.item() for loss in step.losses) / len(step.losses),
            samples=step.samples,
            peak_bytes=step.peak_bytes,
            provisional=step.provisional,
            overrun_s=sum(collective.overrun_s for collective in step.collectives),
            clock_error_s=self._clock.error_s,
        )
        self._clock.release(used)
        return stamps
