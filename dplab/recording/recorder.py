"""Recording a training loop that dplab does not run."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from dplab.config.settings import Settings
from dplab.recording.placement import placement_of
from dplab.recording.writer import RankWriter, WriterThread
from dplab.timeline.observations import BlindSpots, BucketLayout
from dplab.tracing import fingerprints, torch_private
from dplab.tracing.instruments import Instruments, hardware_of_this_job
from dplab.tracing.patches import Patches
from dplab.tracing.records import StepRecord
from dplab.tracing.sampling import Sampling
from dplab.tracing.tracer import GRADIENT_SAMPLING, StepTracer
from dplab.training.model import describe, trainable

_FIRST_TRACED = 16
_GRADIENTS_SAMPLED_UNTIL = 64
_BATCHES_COMPARED = 4  # at the start of each epoch
_MOST_PHASES = 30_000  # in a step; more mean that the optimizer is not the one that steps


@contextmanager
def record(
    model: nn.Module, optimizer: Any, folder: str | PathLike[str], *, trace_every: int | None = None
) -> Iterator[None]:
    """Time each step of the loop inside, into a new recording in `folder`, for `dplab.load`.

    `model` is the DistributedDataParallel or FSDP2 model that the loop calls, compiled or not.
    All steps have their phases. The first have their collectives too, and then ever fewer, or one in `trace_every`.
    A fault of the recorder ends the recording with one line on stderr; training goes on.
    """
    wrapper = torch_private.uncompiled(model)
    if not isinstance(wrapper, DistributedDataParallel | FSDPModule):
        raise TypeError(
            f"record got a {type(wrapper).__name__}; pass the model after DistributedDataParallel(...), "
            "fully_shard(...) or accelerator.prepare(...), in a job started by torchrun."
        )
    stepping = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wraps the real one
    if not isinstance(stepping, torch.optim.Optimizer):
        raise TypeError(f"record got a {type(optimizer).__name__} as the optimizer; pass the one that the loop steps.")
    recorder = _Recorder(model, wrapper, Settings(trace_every=trace_every))
    with ExitStack() as attached:
        recorder.guarded(recorder.attach)(attached, stepping, Path(folder).expanduser())
        raised = True
        try:
            yield
            raised = False
        finally:
            recorder.finish(wait=not raised)  # after an exception the device may never get to the end of its queue


class _Recorder:
    """Turns the loop's calls into the phases of a step, which ends with the optimizer's."""

    def __init__(self, model: nn.Module, wrapper: Any, settings: Settings) -> None:
        self._model, self._wrapper, self._settings = model, wrapper, settings
        self._ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self._failed = self._trained = self._evaluating = self._knows_buckets = self._marking_gradients = False
        self._step = self._depth = self._shadowed = self._compare_batches_until = 0
        self._sampling = Sampling(_FIRST_TRACED, settings.trace_every)
        self._gradient_hooks = ExitStack()
        self._news: deque[object] = deque()  # for the writer
        self._repeats_epochs = False
        self._thread: WriterThread | None = None

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def safely(*arguments: Any) -> None:
            if not self._failed:
                try:
                    function(*arguments)
                except Exception as error:
                    self._fail(error)

        return safely

    def _fail(self, error: Exception) -> None:
        if self._failed:
            return
        self._failed = True
        with suppress(Exception):  # the disk that is full may hold stderr too
            print(f"dplab.record stopped on rank {dist.get_rank()}, training goes on: {error!r}", file=sys.stderr)
        if self._thread:
            self._tracer.stop()

    def attach(self, stack: ExitStack, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        ddp = self._ddp
        module = torch_private.uncompiled(ddp.module) if ddp else self._wrapper
        self._placement = placement = placement_of(self._wrapper)
        self._parameters = list(trainable(module).values()) if ddp else []
        self._instruments = Instruments(placement.device)
        self._tracer = tracer = StepTracer(self._instruments.clock, placement.device, on_fault=self._fail)
        self._has_reducer = bool(ddp and torch_private.has_reducer(ddp))
        tracer.collectives.number_buckets_of(self._parameters if self._has_reducer else [])
        settings = self._settings.changed(**(torch_private.options_of(ddp) if ddp else {"strategy": "zero3"}))
        hardware = hardware_of_this_job(placement.device, placement.backend)
        # No notes: the loop may yet switch the model to training.
        self._writer = RankWriter(folder, describe(module, None).facts(hardware, settings, notes=()))

        self._watch_the_loop(stack.enter_context(tracer.attached(side_streams=not ddp)), optimizer)
        stack.callback(self._gradient_hooks.close)
        self._thread = WriterThread(self.guarded(self._write), placement.device)
        self._begin_step()

    def _watch_the_loop(self, patches: Patches, optimizer: torch.optim.Optimizer) -> None:
        """The model's class is patched, since a hook on the model would go into its copies and pickles."""

        def handler(function: Callable[..., None]) -> Callable[..., None]:
            def in_a_step(*arguments: Any) -> None:
                if tracer.in_step:  # not after a fault, nor while a CUDA graph is captured
                    try:
                        function(*arguments)
                    except Exception as error:
                        self._fail(error)

            torch_private.never_compile(in_a_step, recursive=True)
            return in_a_step

        tracer, model, epochs = self._tracer, self._model, weakref.WeakKeyDictionary[Any, int]()
        before_forward, after_evaluation = handler(self._before_forward), handler(self._after_evaluation)
        before_backward, after_backward = handler(self._before_backward), handler(self._after_backward)
        end_step, on_epoch = handler(self._end_step), handler(self._on_epoch)

        def call(real: Any, module: Any, *arguments: Any, **keywords: Any) -> Any:
            if module is not model or self._depth:
                return real(module, *arguments, **keywords)
            if torch.is_grad_enabled():
                before_forward(arguments, keywords)
                return real(module, *arguments, **keywords)
            result = real(module, *arguments, **keywords)
            after_evaluation()
            return result

        # torch has no hook for the start of backward, which is where the loss ends, nor for a step that is skipped.
        def backward(real: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._depth:  # as when checkpointing calls backward inside backward
                return real(*arguments, **keywords)
            before_backward()
            self._depth += 1
            try:
                result = real(*arguments, **keywords)
            finally:
                self._depth -= 1
            after_backward()
            return result

        def update(real: Any, *arguments: Any, **keywords: Any) -> Any:
            result = real(*arguments, **keywords)
            end_step()
            return result

        def iterate(real: Any, sampler: Any) -> Any:
            on_epoch(sampler, epochs)
            return real(sampler)

        def shadow(real: Any, hook: Any) -> Any:
            result = real(hook)
            if hook.ddp is self._ddp:
                on_shadowed()
            return result

        on_shadowed = handler(self._on_shadowed)
        patches.wrap(torch_private.JOIN_HOOK, "main_hook", shadow)
        patches.wrap(type(model), "__call__", call, runs_user_code=True)
        patches.wrap(torch.autograd, "backward", backward, runs_user_code=True)
        patches.wrap(torch.GradScaler, "update", update)
        patches.wrap(DistributedSampler, "__iter__", iterate)
        # An optimizer leaves its hooks out of its copies. The compiler must stop for them, or the step would not end.
        patches.on_close(
            optimizer.register_step_pre_hook(torch.compiler.disable(handler(self._before_optimizer))).remove
        )
        patches.on_close(optimizer.register_step_post_hook(torch.compiler.disable(end_step)).remove)

    def _on_epoch(self, sampler: Any, epochs: weakref.WeakKeyDictionary[Any, int]) -> None:
        self._repeats_epochs |= epochs.get(sampler) == sampler.epoch
        epochs[sampler] = sampler.epoch
        self._compare_batches_until = self._step + _BATCHES_COMPARED

    def _on_shadowed(self) -> None:
        """Under `join`, a rank without data answers the others' micro-batches. Its count of steps must keep up."""
        self._shadowed += 1
        if self._shadowed % self._writer.builder.known.settings.accumulate == 0:
            self._step += 1
            self._leave_out_what_went_before()

    def _begin_step(self) -> None:
        self._trained = False
        if self._marking_gradients:
            self._marking_gradients = False
            self._gradient_hooks.close()
        self._tracer.begin_step(self._step, traced=self._sampling.is_traced(self._step), phase="data")

    def _before_forward(self, arguments: Any, keywords: Any) -> None:
        tracer, training = self._tracer, self._model.training
        if (self._evaluating and training and not self._trained) or len(tracer.step.phases) > _MOST_PHASES:
            self._leave_out_what_went_before()
        self._evaluating = not training
        if tracer.phase == "forward":
            return
        step, batch = tracer.step, arguments or keywords
        if tracer.phase == "clip":  # no optimizer came, so that was the next micro-batch being fetched
            tracer.rename_phase("data")
        elif not self._trained and (step.traced or self._step < self._compare_batches_until):
            self._sample_first_batch((arguments, keywords))
        if self._placement.spans_all_ranks:
            step.samples += fingerprints.leading_size(batch) or fingerprints.leading_size(keywords)
        tracer.enter("forward")

    def _sample_first_batch(self, batch: Any) -> None:
        step = self._tracer.step
        if self._placement.spans_all_ranks:
            step.batch = fingerprints.sample_batch(batch)
        if self._has_reducer and self._is_sampled() and self._step < _GRADIENTS_SAMPLED_UNTIL:
            self._marking_gradients = True
            self._gradient_hooks.enter_context(self._tracer.marking_gradients(self._parameters))

    def _is_sampled(self) -> bool:
        """Whether this step also looks at each parameter."""
        thinned = self._step >= _FIRST_TRACED and (self._settings.trace_every or GRADIENT_SAMPLING) >= GRADIENT_SAMPLING
        return self._tracer.step.traced and (thinned or self._step % GRADIENT_SAMPLING == 1)

    def _after_evaluation(self) -> None:
        if self._tracer.phase == "data" and not self._trained:
            self._leave_out_what_went_before()

    def _leave_out_what_went_before(self) -> None:
        """An evaluation belongs to no step."""
        self._tracer.restart()
        self._begin_step()

    def _before_backward(self) -> None:
        self._tracer.enter("backward")
        self._trained = True

    def _after_backward(self) -> None:
        self._tracer.enter("clip")

    def _before_optimizer(self, *_: Any) -> None:
        if self._trained:
            self._tracer.enter("optimizer")

    def _end_step(self, *_: Any) -> None:
        if not self._trained:
            return
        step = self._tracer.step
        if step.traced:
            self._end_traced_step()
        self._tracer.end_step()
        if self._step < _FIRST_TRACED and self._thread:
            self._thread.wake()
        self._step += 1
        self._begin_step()

    def _end_traced_step(self) -> None:
        step, ddp = self._tracer.step, self._ddp
        if ddp and self._has_reducer and not self._knows_buckets:
            self._knows_buckets = torch_private.has_final_buckets(ddp)
            step.provisional = not self._knows_buckets
            if self._knows_buckets:
                self._news.append(BucketLayout.of(torch_private.bucket_members(ddp), self._parameters))
        if ddp and self._placement.spans_all_ranks and self._is_sampled():
            step.weights = fingerprints.sample_weights(self._parameters)
        if self._step == _FIRST_TRACED - 1:
            self._sampling.collectives = len(step.collectives)

    def _write(self, wait: bool = False) -> None:
        """On the writer's thread, but for the last time."""
        steps, builder = self._tracer.finished_steps(wait=wait), self._writer.builder
        for step in steps:
            if step.step in (0, 1) or step.gradients:
                builder.update(settings=_observed(builder.known.settings, step, sharded=not self._ddp))
        if self._repeats_epochs and builder.known.settings.set_epoch:
            builder.update(settings=builder.known.settings.changed(set_epoch=False))
        if (blind_spots := tuple(self._tracer.blind_spots)) != builder.known.caveats:
            self._news.append(BlindSpots(blind_spots))
        peak_bytes = self._instruments.memory.read() if steps else 0
        news = [self._news.popleft() for _ in range(len(self._news))]
        self._writer.write([*news, *(step._replace(peak_bytes=peak_bytes) for step in steps)])

    def finish(self, *, wait: bool) -> None:
        if not self._thread:
            return
        self._tracer.stop()
        self._thread.stop()
        self.guarded(self._write)(wait)
        try:
            self._writer.close(whole=not self._failed)
        except OSError as error:
            self._fail(error)


def _observed(settings: Settings, step: StepRecord, *, sharded: bool) -> Settings:
    """What the loop does, and no object says."""
    backwards = {index for index, phase in enumerate(step.phases) if phase.name == "backward"}
    reducing = {own.phase for own in step.collectives if own.bucket >= 0}
    changes: dict[str, Any] = {"accumulate": len(backwards)}
    changes["no_sync"] = len(reducing) <= 1 and not (settings.static_graph and len(backwards) > 1)
    if sharded:
        regathers = any(own.purpose == "weights" and own.phase in backwards for own in step.collectives)
        changes["strategy"] = "zero3" if regathers else "zero2"
    return settings.changed(**changes)
