"""One Train command: wrap the model, run the steps, report them."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist

from dplab.config.schedule import Epochs, lr_factor
from dplab.config.settings import Settings
from dplab.runtime.protocol import Order, Scores, Train
from dplab.runtime.worker.emulation import EmulatedLane
from dplab.runtime.worker.rank_context import RankContext
from dplab.timeline.observations import BucketLayout
from dplab.tracing.c10d_patch import tapped
from dplab.tracing.fingerprints import sample_weights
from dplab.tracing.tracer import GRADIENT_SAMPLING, StepTracer
from dplab.training.comm_context import CommContext
from dplab.training.evaluation import Norms, evaluate
from dplab.training.job import Job
from dplab.training.memory_tracker import MemoryTracker
from dplab.training.step import train_step
from dplab.training.strategies.base import Strategy


def strategy_class(settings: Settings) -> type[Strategy]:
    module, _, name = settings.spec.home.partition(".")
    return getattr(importlib.import_module(f"dplab.training.strategies.{module}"), name)


class Trainer:
    """A failure needs no cleaning up here: the controller replaces all ranks."""

    def __init__(self, context: RankContext, job: Job, command: Train, send: Callable[[object], None]) -> None:
        self._context, self._job, self._command, self._send = context, job, command, send
        self._settings = settings = command.settings
        context.progress.enter("wrapping")
        self._tracer = StepTracer(context.clock, context.lane, context.progress)
        self._comm = CommContext(self._tracer, context.device, for_ddp=strategy_class(settings).waits_in_backward)
        self._link = settings.link and EmulatedLane(context, settings.link)
        self._scaler = torch.GradScaler(job.device.type, enabled=settings.autocast == "fp16")
        job.release_strategy()
        job.copy_from_rank_0()
        job.ready_order = [job.parameters[index] for index in command.ready_order]
        job.strategy = self._strategy = strategy_class(settings)(job, self._comm, settings)
        self._settling = 0 if command.ready_order else settings.settling_steps
        # A sparse bucket can be read only after a backward has filled it.
        self._layout_step = self._settling - 1 + any(parameter.sparse for parameter in job.description.parameters)
        self._norms = Norms(job, self._tracer) if command.epochs and Norms.available(job, settings) else None

    def run(self) -> None:
        context, tracer, settings, epochs = self._context, self._tracer, self._settings, self._command.epochs
        if self._layout_step < 0:
            self._send_layout()
        watching = context.clock.watching_waits(tracer.blocking) if self._strategy.uses_streams else nullcontext()
        with tapped(tracer), watching:
            for done in range(settings.warmup_steps + settings.steps):
                if not context.shared.may_start(done):
                    break
                self._step(done, done - settings.warmup_steps)
                if tracer.reading_is_due() or epochs:
                    self._report()
                if epochs:
                    self._after_step_of_fit(epochs, done)
            self._report(wait=True)
        if self._link:
            self._link.close()
        self._comm.close()

    def _step(self, done: int, step: int) -> None:
        context, job, tracer, settings, strategy = (
            self._context,
            self._job,
            self._tracer,
            self._settings,
            self._strategy,
        )
        if step == 0:
            tracer.lane = self._link or context.lane  # nobody sees the warm-up, so it need not be slow
            context.memory.reset()
            tracer.restart()
        tracker = MemoryTracker(strategy) if done == 0 and self._settling else None
        tracer.observers = list(filter(None, (tracker, self._norms)))
        number = step + self._command.first_step * (step >= 0)
        tracer.begin_step(number, provisional=done < self._settling and settings.rebuilds_buckets)
        if settings.lr_scaling or settings.lr_warmup_steps:
            job.scale_lr(lr_factor(settings, job.steps_done, dist.get_world_size()))
        # The last warm-up step is a sampled one, for free.
        sampled = step % GRADIENT_SAMPLING == GRADIENT_SAMPLING - 1 or (tracker and step == 0)
        epochs = self._command.epochs
        micro_batches = len(epochs.batch_sizes(step)) if epochs else settings.accumulate
        with tracer.marking_gradients(job.parameters) if sampled and settings.strategy == "ddp" else nullcontext():
            train_step(job, strategy, settings, self._scaler, tracer, micro_batches)
        job.steps_done += 1
        if sampled and settings.spec.stage < 2:
            tracer.note_weights(sample_weights(job.parameters))
        if tracker:
            self._send(tracker.close())
        if done == self._settling - 1:
            tracer.enter("rebuild")
            strategy.settle()
        if done == self._layout_step:
            self._send_layout()
        tracer.end_step(context.memory.read())

    def _send_layout(self) -> None:
        # From every rank, so that none starts the next step late.
        self._send(BucketLayout.of(self._strategy.buckets(), self._job.parameters))

    def _report(self, *, wait: bool = False) -> None:
        for record in self._tracer.finished_steps(wait=wait):
            if record.step >= 0 or record.gradients:
                self._send(record)

    def _after_step_of_fit(self, epochs: Epochs, step: int) -> None:
        job = self._job
        while job.batches.orders:
            self._send(Order(*job.batches.orders.pop(0)))
        if job.workload.test_data is not None and epochs.evaluates_after(step):
            self._send(Scores(step + 1, evaluate(job, self._strategy.model, self._settings, self._context.progress)))
            self._tracer.restart()
