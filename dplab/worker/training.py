"""One Train command: wrap the model, run the steps, report them."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext

import torch

from dplab.core.messages import Buckets, Train
from dplab.core.settings import Settings
from dplab.worker.emulation import EmulatedLane
from dplab.worker.fingerprints import sample_weights
from dplab.worker.job import Job
from dplab.worker.ledger import Ledger
from dplab.worker.probe import GRADIENT_SAMPLING, Probe
from dplab.worker.seat import Seat
from dplab.worker.step import train_step
from dplab.worker.strategies.base import Strategy
from dplab.worker.taps import tapped
from dplab.worker.wire import Wire


def strategy_class(settings: Settings) -> type[Strategy]:
    module, _, name = settings.traits.home.partition(".")
    return getattr(importlib.import_module(f"dplab.worker.strategies.{module}"), name)


def train(seat: Seat, job: Job, command: Train, send: Callable[[object], None]) -> None:
    """A failure needs no cleaning up here: the kernel replaces all ranks."""
    settings, warmup = command.settings, command.settings.warmup_steps
    seat.row.enter("wrapping")
    probe = Probe(seat.clock, seat.lane, seat.row)
    wire = Wire(probe, seat.device, for_ddp=strategy_class(settings).waits_in_backward)
    link = settings.link and EmulatedLane(seat, settings.link)
    scaler = torch.GradScaler(job.device.type, enabled=settings.autocast == "fp16")
    job.release_strategy()
    job.copy_from_rank_0()
    job.ready_order = [job.parameters[index] for index in command.ready_order]
    job.strategy = strategy = strategy_class(settings)(job, wire, settings)
    settling = 0 if command.ready_order else settings.settling_steps
    # A sparse bucket can be read only after a backward has filled it.
    layout_step = max(settling - 1, 0) + any(parameter.sparse for parameter in job.description.parameters)
    if command.ready_order:
        layout_step = -1
        send(Buckets.of(strategy.buckets(), job.parameters))

    def report(*, wait: bool = False) -> None:
        for stamps in probe.finished_steps(wait=wait):
            if stamps.step >= 0 or stamps.gradients:
                send(stamps)

    with tapped(probe), seat.clock.watching_waits(probe.blocking) if strategy.uses_streams else nullcontext():
        for done in range(warmup + settings.steps):
            if not seat.board.may_start(done):
                break
            step, first_look = done - warmup, done == 0 and not command.ready_order
            if step == 0:
                probe.lane = link or seat.lane  # nobody sees the warm-up, so it need not be slow
                seat.memory.reset()
                probe.restart()
            probe.observer = ledger = Ledger(strategy) if first_look else None
            probe.begin_step(step, provisional=done < settling and settings.rebuilds_buckets)
            # The last warm-up step is a sampled one, for free.
            due = step % GRADIENT_SAMPLING == GRADIENT_SAMPLING - 1 or (first_look and not warmup)
            with probe.marking_gradients(job.parameters) if due and settings.strategy == "ddp" else nullcontext():
                train_step(job, strategy, settings, scaler, probe)
            if due and settings.traits.stage < 2:
                probe.note_weights(sample_weights(job.parameters))
            if ledger:
                send(ledger.close())
            if done == settling - 1:
                probe.enter("rebuild")
                strategy.settle()
            if done == layout_step:
                send(
                    Buckets.of(strategy.buckets(), job.parameters)
                )  # from every rank, so that none starts the next step late
            probe.end_step(seat.memory.read())
            report()
        report(wait=True)
    if link:
        link.close()
    wire.close()
