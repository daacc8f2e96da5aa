"""One Train command: wrap the model, run the steps, report them."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist

from dplab.core.messages import Buckets, Order, Scores, Train
from dplab.core.schedule import Epochs, lr_factor
from dplab.core.settings import Settings
from dplab.worker.emulation import EmulatedLane
from dplab.worker.epochs import Norms, evaluate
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


class Trainer:
    """A failure needs no cleaning up here: the kernel replaces all ranks."""

    def __init__(self, seat: Seat, job: Job, command: Train, send: Callable[[object], None]) -> None:
        self._seat, self._job, self._command, self._send = seat, job, command, send
        self._settings = settings = command.settings
        seat.row.enter("wrapping")
        self._probe = Probe(seat.clock, seat.lane, seat.row)
        self._wire = Wire(self._probe, seat.device, for_ddp=strategy_class(settings).waits_in_backward)
        self._link = settings.link and EmulatedLane(seat, settings.link)
        self._scaler = torch.GradScaler(job.device.type, enabled=settings.autocast == "fp16")
        job.release_strategy()
        job.copy_from_rank_0()
        job.ready_order = [job.parameters[index] for index in command.ready_order]
        job.strategy = self._strategy = strategy_class(settings)(job, self._wire, settings)
        self._settling = 0 if command.ready_order else settings.settling_steps
        # A sparse bucket can be read only after a backward has filled it.
        self._layout_step = self._settling - 1 + any(parameter.sparse for parameter in job.description.parameters)
        self._norms = Norms(job, self._probe) if command.epochs and Norms.available(job, settings) else None

    def run(self) -> None:
        seat, probe, settings, epochs = self._seat, self._probe, self._settings, self._command.epochs
        if self._layout_step < 0:
            self._send_layout()
        watching = seat.clock.watching_waits(probe.blocking) if self._strategy.uses_streams else nullcontext()
        with tapped(probe), watching:
            for done in range(settings.warmup_steps + settings.steps):
                if not seat.board.may_start(done):
                    break
                self._step(done, done - settings.warmup_steps)
                if probe.reading_is_due() or epochs:
                    self._report()
                if epochs:
                    self._after_step_of_fit(epochs, done)
            self._report(wait=True)
        if self._link:
            self._link.close()
        self._wire.close()

    def _step(self, done: int, step: int) -> None:
        seat, job, probe, settings, strategy = self._seat, self._job, self._probe, self._settings, self._strategy
        if step == 0:
            probe.lane = self._link or seat.lane  # nobody sees the warm-up, so it need not be slow
            seat.memory.reset()
            probe.restart()
        ledger = Ledger(strategy) if done == 0 and self._settling else None
        probe.observers = list(filter(None, (ledger, self._norms)))
        number = step + self._command.first_step * (step >= 0)
        probe.begin_step(number, provisional=done < self._settling and settings.rebuilds_buckets)
        if settings.lr_scaling or settings.lr_warmup_steps:
            job.scale_lr(lr_factor(settings, job.steps_done, dist.get_world_size()))
        # The last warm-up step is a sampled one, for free.
        sampled = step % GRADIENT_SAMPLING == GRADIENT_SAMPLING - 1 or (ledger and step == 0)
        epochs = self._command.epochs
        micro_batches = len(epochs.batch_sizes(step)) if epochs else settings.accumulate
        with probe.marking_gradients(job.parameters) if sampled and settings.strategy == "ddp" else nullcontext():
            train_step(job, strategy, settings, self._scaler, probe, micro_batches)
        job.steps_done += 1
        if sampled and settings.traits.stage < 2:
            probe.note_weights(sample_weights(job.parameters))
        if ledger:
            self._send(ledger.close())
        if done == self._settling - 1:
            probe.enter("rebuild")
            strategy.settle()
        if done == self._layout_step:
            self._send_layout()
        probe.end_step(seat.memory.read())

    def _send_layout(self) -> None:
        # From every rank, so that none starts the next step late.
        self._send(Buckets.of(self._strategy.buckets(), self._job.parameters))

    def _report(self, *, wait: bool = False) -> None:
        for stamps in self._probe.finished_steps(wait=wait):
            if stamps.step >= 0 or stamps.gradients:
                self._send(stamps)

    def _after_step_of_fit(self, epochs: Epochs, step: int) -> None:
        job = self._job
        while job.batches.orders:
            self._send(Order(*job.batches.orders.pop(0)))
        if job.workload.test_data is not None and epochs.evaluates_after(step):
            self._send(Scores(step + 1, evaluate(job, self._strategy.model, self._settings, self._seat.row)))
            self._probe.restart()
