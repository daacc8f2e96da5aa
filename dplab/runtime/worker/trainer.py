"""One Train command: wrap the model, run the steps, report them."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median

import torch
import torch.distributed as dist

from dplab.config.schedule import Epochs, lr_factor
from dplab.config.settings import Settings
from dplab.runtime.protocol import Order, Scores, Train
from dplab.runtime.worker.emulation import EmulatedLink
from dplab.runtime.worker.rank_context import RankContext
from dplab.runtime.worker.untraced import time_untraced
from dplab.timeline.observations import BlindSpots, BucketLayout, UntracedSteps
from dplab.tracing.fingerprints import sample_weights
from dplab.tracing.sampling import Sampling, tracing_cost_ms
from dplab.tracing.tracer import GRADIENT_SAMPLING, StepTracer
from dplab.training.comm_context import CommContext
from dplab.training.evaluation import Norms, evaluate
from dplab.training.job import Job
from dplab.training.memory_tracker import MemoryTracker
from dplab.training.step import train_step
from dplab.training.strategies.base import Strategy

_FIRST_TRACED = 3
_UNTRACED_REPORT_S = 0.1  # so that most untraced steps report nothing
_STEPS_FOR_COST = 32
_NEGLIGIBLE_COST = 0.005  # of the step


def strategy_class(settings: Settings) -> type[Strategy]:
    module, _, name = settings.spec.home.partition(".")
    return getattr(importlib.import_module(f"dplab.training.strategies.{module}"), name)


class Trainer:
    """A failure needs no cleaning up here: the controller replaces all ranks."""

    def __init__(self, context: RankContext, job: Job, command: Train, send: Callable[[object], None]) -> None:
        self._context, self._job, self._command, self._send = context, job, command, send
        self._settings = settings = command.settings
        context.progress.enter("wrapping")
        self._tracer = tracer = StepTracer(context.clock, context.device, context.progress)
        self._comm = CommContext(tracer, context.device)
        self._link = EmulatedLink(context, settings.link, tracer.collectives.blocking) if settings.link else None
        # A fit takes the gradients' norms from the buckets as they pass.
        traces_all = settings.needs_tracing or command.epochs
        self._sampling = Sampling(_FIRST_TRACED, 1 if traces_all else settings.trace_every or 1)
        self._traced_steps = self._first_batch = self._peak_bytes = 0
        self._cost_shares: list[float] = []  # of tracing, in the first steps
        self._scaler = torch.GradScaler(job.device.type, enabled=settings.autocast == "fp16")
        job.release_strategy()
        job.adopt(settings)
        job.copy_from_rank_0()
        job.ready_order = [job.parameters[index] for index in command.ready_order]
        job.strategy = self._strategy = strategy_class(settings)(job, self._comm, settings)
        self._settling = 0 if command.ready_order else settings.settling_steps
        # A sparse bucket can be read only after a backward has filled it.
        self._layout_step = self._settling - 1 + any(parameter.sparse for parameter in job.description.parameters)
        self._norms = Norms(job, self._tracer) if command.epochs and Norms.available(job, settings) else None

    def run(self) -> None:
        context, tracer, settings, epochs = self._context, self._tracer, self._settings, self._command.epochs
        tracer.collectives.number_buckets_of((self._job.parameters if self._strategy.has_buckets else [], 0))
        if self._layout_step < 0:
            self._send_layout()
        total, done = settings.warmup_steps + settings.steps, 0
        with tracer.attached(side_streams=self._strategy.uses_streams):
            while done < total and context.shared.may_start(done):
                self._step(done, done - settings.warmup_steps)
                due_s = context.clock.read_every_s if tracer.step.traced else _UNTRACED_REPORT_S
                if epochs or tracer.seconds_since_reading() >= due_s:
                    self._report()
                if epochs:
                    self._after_step_of_fit(epochs, done)
                done += 1
            self._report(wait=True)
        self._send(BlindSpots(tuple(tracer.blind_spots)))
        if done == total and (count := self._untraced_steps()):
            self._job.batches.repeat_from(max(self._first_batch - settings.accumulate, 0))
            self._send(UntracedSteps(time_untraced(context, self._job, self._train_step, count, done)))
        if self._link:
            self._link.close()
        self._comm.close()

    def _untraced_steps(self) -> int:
        settings, asked = self._settings, self._command.untraced_steps
        if settings.needs_tracing or settings.trace_every or self._command.epochs:
            return 0
        if asked is not None:
            return asked
        share = torch.tensor([median(self._cost_shares)], device=self._job.device)
        dist.all_reduce(share, dist.ReduceOp.MAX)
        return settings.steps * (share.item() > _NEGLIGIBLE_COST)

    def _train_step(self, micro_batches: int | None = None) -> None:
        settings = self._settings
        train_step(
            self._job, self._strategy, settings, self._scaler, self._tracer, micro_batches or settings.accumulate
        )

    def _step(self, done: int, step: int) -> None:
        context, job, tracer, settings = self._context, self._job, self._tracer, self._settings
        if step == 0:
            tracer.collectives.link = self._link  # nobody sees the warm-up, so it need not be slow
            context.memory.reset()
            tracer.restart()
            self._first_batch = job.batches.taken
        tracker = MemoryTracker(self._strategy) if done == 0 and self._settling else None
        tracer.observers = list(filter(None, (tracker, self._norms)))
        number, traced = step + self._command.first_step * (step >= 0), self._sampling.is_traced(step)
        context.progress.begin_step(number, traced=traced)
        tracer.begin_step(number, traced=traced)
        tracer.step.provisional = done < self._settling and settings.rebuilds_buckets
        if settings.lr_scaling or settings.lr_warmup_steps:
            job.scale_lr(lr_factor(settings, job.steps_done, dist.get_world_size()))
        # The last warm-up step is a sampled one, for free.
        self._traced_steps += traced and step >= 0
        due = step == -1 or (step >= 0 and traced and self._traced_steps % GRADIENT_SAMPLING == 0)
        sampled, epochs = due or (tracker and step == 0), self._command.epochs
        if sampled and step <= 0 and not settings.spec.sharder:
            tracer.note_lookups(job.parameters, job.description.parameters)
        with tracer.marking_gradients(job.parameters) if sampled and not settings.spec.sharder else nullcontext():
            self._train_step(len(epochs.batch_sizes(step)) if epochs else None)
        job.steps_done += 1
        if sampled and settings.spec.stage < 2:
            tracer.step.weights = sample_weights(job.parameters)
        if tracker:
            self._send(tracker.close())
            tracer.observers = []
        if done == self._settling - 1:
            tracer.enter("rebuild")
            self._strategy.settle()
        if done == self._layout_step:
            self._send_layout()
        if traced or step == settings.steps - 1:
            self._peak_bytes = context.memory.read()
        tracer.step.peak_bytes = self._peak_bytes
        tracer.end_step()

    def _send_layout(self) -> None:
        # From every rank, so that none starts the next step late.
        self._send(BucketLayout.of(self._strategy.buckets(), self._job.parameters))

    def _report(self, *, wait: bool = False) -> None:
        for record in self._tracer.finished_steps(wait=wait):
            if record.step >= 0 and len(self._cost_shares) < _STEPS_FOR_COST:
                self._cost_shares.append(tracing_cost_ms(len(record.collectives)) / 1e3 / record.seconds)
            if record.step >= 0 or record.gradients:
                self._send(record)

    def _after_step_of_fit(self, epochs: Epochs, step: int) -> None:
        job = self._job
        while job.batches.loader and job.batches.loader.orders:
            self._send(Order(*job.batches.loader.orders.pop(0)))
        if job.workload.test_data is not None and epochs.evaluates_after(step):
            self._send(Scores(step + 1, evaluate(job, self._strategy.model, self._settings, self._context.progress)))
            self._tracer.restart()
