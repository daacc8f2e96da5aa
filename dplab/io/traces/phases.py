"""Cutting the host's time into steps and phases."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from dplab.io.traces.events import Event, Events


class Window(NamedTuple):
    number: int
    start: float
    end: float


def within(events: Sequence[Event], start: float, end: float) -> Sequence[Event]:
    first, last = (bisect_left(events, time, key=lambda event: event.start) for time in (start, end))
    return events[first:last]


class Cutter:
    def __init__(self, events: Events) -> None:
        self._events, self._host = events, events.host
        self._autograd = sorted([*events.host["backward"], *events.host["gradient"]], key=lambda event: event.start)

    def steps(self) -> tuple[list[Window], str | None]:
        """The steps, and a note if the trace does not mark them."""
        marked = {int(event.name.partition("#")[2]): event for event in self._host["step"]}
        if marked:
            windows = [Window(number, event.start, event.end) for number, event in sorted(marked.items())]
            # A profiler that stops right after `step()` leaves an empty one behind.
            return [own for own in windows if within(self._autograd, own.start, own.end)] or windows, None
        edges = [self._events.extent[0]]
        for event in self._host["optimizer"]:
            if within(self._autograd, edges[-1], event.start):
                edges.append(event.end)
            elif len(edges) > 1:  # a second optimizer of the same step
                edges[-1] = max(edges[-1], event.end)
        how = "To mark steps, give the profiler a schedule and call its step() in the loop."
        if len(edges) == 1:
            return [Window(0, *self._events.extent)], f"The trace has no steps, so all of it is shown as one. {how}"
        windows = [Window(number, start, end) for number, (start, end) in enumerate(pairwise(edges))]
        return windows, f"The trace marks no steps, so each is taken to end with the optimizer. {how}"

    def phases(self, step: Window) -> list[tuple[str, float]]:
        """Each phase and its end. One starts where the last ended."""
        autograd = within(self._autograd, step.start, step.end)
        forwards, loaders, optimizers, copies = (
            within(self._host[role], step.start, step.end) for role in ("forward", "loader", "optimizer", "copy_out")
        )
        # Backward passes are told apart by what lies between them.
        breaks = sorted(event.start for event in (*forwards, *loaders, *optimizers))
        passes = [
            own
            for start, end in zip([step.start, *breaks], [*breaks, step.end], strict=True)
            if (own := within(autograd, start, end))
        ]
        phases, now = [], step.start
        for position, own in enumerate(passes):
            began, ended = max(own[0].start, now), max(event.end for event in own)
            marks = [event.start for event in within(forwards, now, began)] or [
                event.end for event in within(loaders, now, began)
            ]
            phases += [("data", min(marks[0], began))] if marks else []
            phases += [("forward", began), ("backward", now := ended)]
            until = passes[position + 1][0].start if position + 1 < len(passes) else step.end
            for kind, closing in (("copy_out", copies), ("optimizer", optimizers)):
                if done := within(closing, now, until):
                    phases.append((kind, now := max(event.end for event in done)))
        return [*phases, ("data" if passes else "forward", max(step.end, now))]
