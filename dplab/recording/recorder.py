"""Recording a training loop that dplab does not run."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from dplab.recording import loop
from dplab.recording.batches import BatchCounter
from dplab.recording.hooks import Hooks
from dplab.recording.host import HostWatcher
from dplab.recording.job import Job
from dplab.recording.memory import MemoryCount
from dplab.recording.models import Model, framework_in_use
from dplab.recording.options import Options
from dplab.recording.placement import Placement, Wrapper, on_default_group
from dplab.recording.reporter import Reporter
from dplab.timeline.metadata import Observed
from dplab.tracing import fingerprints, torch_private
from dplab.tracing.clocks import HostClock
from dplab.tracing.instruments import Instruments
from dplab.tracing.patches import Patches
from dplab.tracing.sampling import Sampling
from dplab.tracing.tracer import GRADIENT_SAMPLING, StepTracer

_FIRST_TRACED = 16
_GRADIENTS_SAMPLED_UNTIL = 64
_BATCHES_COMPARED = 4  # at the start of each epoch
_MEMORY_STEP = 2
_UNSEEN_FORWARD = (
    "No call of a model was seen before backward, as when the whole step is compiled. "
    "So forward includes the loop's own code before it."
)
_ACTIVE: weakref.WeakSet[Recorder] = weakref.WeakSet()


class Recorder:
    """Turns a loop's calls into steps. Until it trains, only the host's clock is read and nothing is written."""

    def __init__(self, options: Options, *, optimizer: object = None, before_ms: float = 0.0) -> None:
        self._options, self._nesting = options, len(_ACTIVE)
        self._job = Job(options.trace_every, Observed(before_ms=before_ms))
        self._batches = BatchCounter(options.batch_size, options.sequence_length)
        self._optimizers = loop.Optimizers(None if optimizer is None else id(optimizer))
        self._sampling = Sampling(_FIRST_TRACED, options.trace_every)
        self._tracer = StepTracer(HostClock(), torch.device("cpu"), on_fault=self.fail)
        self.loop = loop.Loop(self._tracer)
        self._exit, self._gradient_hooks = ExitStack(), ExitStack()
        self._reporter: Reporter | None = None
        self._memory: MemoryCount | None = None
        self._failed = self._marking_gradients = self._knows_buckets = self._updated_in_backward = False
        self._step = self._shadowed = self._compare_batches_until = 0
        self._ended: int | None = None  # the last step that this rank did not sit out
        self._updating: int | None = None  # the outermost optimizer
        self._counted: Model | None = None  # whose inputs are this step's samples
        self._loader: tuple[int, int | None, bool] | None = None

    def start(self) -> None:
        _ACTIVE.add(self)
        patches = Patches()
        self._exit.callback(patches.close)
        self._exit.callback(self._gradient_hooks.close)
        self._host, self._hooks = HostWatcher(patches), Hooks(patches, self)
        self._tracer.begin_step(0, traced=False, phase=loop.OWN_CODE)

    def guarded(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            if not self._failed:
                function(*arguments)
        except Exception as error:
            self.fail(error)

    def event(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Only the loop's thread has events; none come after a fault, or while a CUDA graph is captured."""

        def in_a_step(*arguments: Any) -> Any:
            tracer = self._tracer
            try:
                return tracer.in_step and threading.get_ident() == tracer.thread and handler(*arguments)
            except Exception as error:
                self.fail(error)
                return False

        torch_private.never_compile(in_a_step, recursive=True)
        return in_a_step

    def fail(self, error: Exception) -> None:
        if self._failed:
            return
        self._failed = True
        self._tracer.stop()
        with suppress(Exception):  # the disk that is full may hold stderr too
            rank = dist.get_rank() if dist.is_initialized() else 0
            print(f"dplab.record stopped on rank {rank}, training goes on: {error!r}", file=sys.stderr)

    def watch(self, module: nn.Module) -> None:
        """A model that is known to be the loop's."""
        if model := self._job.models.of(module):
            self._start_training(model)

    def _start_training(self, model: Model) -> None:
        self._job.models.start_training(model)
        self._attach(model.placement)
        if self._reporter:
            self._job.note_models()
            self._number_buckets()
        if self._reporter and model.wrapper not in (Wrapper.DDP, Wrapper.NONE):
            self._tracer.listen_to_streams(self._tracer_patches)

    def _attach(self, placement: Placement) -> None:
        """Now that the device is known."""
        if self._reporter:
            return
        if get_worker_info() or (placement.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            self._tracer.stop()
            return
        earlier, self._instruments = self._tracer, Instruments(placement.device)
        self._tracer = self.loop.steps = tracer = StepTracer(
            self._instruments.clock, placement.device, on_fault=self.fail
        )
        self._tracer_patches = self._exit.enter_context(tracer.attached())
        tracer.begin_step(0, phase=earlier.phase)
        tracer.step.phases = earlier.step.phases
        self._reporter = Reporter(
            Path(self._options.folder),
            self._nesting,
            placement,
            self._job,
            tracer,
            self._instruments,
            self._host,
            self.guarded,
        )
        # A process that multiprocessing has forked runs no atexit.
        self._exit.callback(Finalize(None, self.finish, exitpriority=100).cancel)

    def _number_buckets(self) -> None:
        models = self._job.models
        self._knows_buckets = all(model.buckets is not None for model in models.trained)
        reduced = [(model.parameters, first) for model, _, first in models.numbered() if model.has_reducer]
        self._tracer.collectives.number_buckets_of(*reduced)

    def before_epoch(self, arguments: tuple[Any, ...], _: object) -> bool:
        return self.loop.fetch(id(arguments[0].dataset), starts=True)

    def before_fetch(self, arguments: tuple[Any, ...], _: object) -> bool:
        dataset, self._loader = torch_private.loader_of(arguments[0])
        return self.loop.fetch(dataset, starts=False)

    def on_shuffle(self, sampler: Any) -> None:
        self._job.note_shuffle(sampler)
        self._compare_batches_until = self._step + _BATCHES_COMPARED

    def before_call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        if not (model := self._job.models.of(module := arguments[0])):
            return False
        eval_mode = not (module.training and (model.inner or module).training)
        if not torch.is_grad_enabled():
            self.loop.call_without_gradients(model, eval_mode=eval_mode)
            return True
        if not model.is_trained and model.inner and model.is_trainable:
            self._start_training(model)
        first = not self.loop.backwards
        if self.loop.call(model, trainable=model.is_trained, eval_mode=eval_mode) and not self.loop.updates:
            self._count_batch(model, arguments[1:], keywords, first=first)
        return True

    def after_call(self, _: object) -> None:
        self.loop.returned()

    def _count_batch(self, model: Model, arguments: tuple[Any, ...], keywords: dict[str, Any], *, first: bool) -> None:
        step, main = self._tracer.step, self._job.models.main
        if first:
            self._counted, step.samples, step.tokens = model, 0, 0
            if step.traced or self._step < self._compare_batches_until:
                self._sample_first_batch((arguments, keywords), main)
        if model is self._counted and (not main or main.placement.spans_all_ranks):
            self._batches.loader_batch_size = self._loader and self._loader[1]
            samples, tokens = self._batches.count(model, arguments, keywords)
            step.samples, step.tokens = step.samples + samples, step.tokens + tokens

    def _sample_first_batch(self, batch: Any, main: Model | None) -> None:
        if not main or main.placement.spans_all_ranks:
            self._tracer.step.batch = fingerprints.sample_batch(batch)
        alone = main and main.has_reducer and len(self._job.models.trained) == 1
        if main and alone and self._is_sampled() and self._step < _GRADIENTS_SAMPLED_UNTIL:
            self._marking_gradients = True
            self._gradient_hooks.enter_context(self._tracer.marking_gradients(main.parameters))
            if self._step < GRADIENT_SAMPLING:
                self._tracer.note_lookups(main.parameters, main.description.parameters)

    def _is_sampled(self) -> bool:
        """Whether this step also looks at each parameter."""
        thinned = self._step >= _FIRST_TRACED and (self._options.trace_every or GRADIENT_SAMPLING) >= GRADIENT_SAMPLING
        return self._tracer.step.traced and (thinned or self._step % GRADIENT_SAMPLING == 1)

    def before_backward(self, arguments: tuple[Any, ...], _: object) -> bool:
        loss = arguments[0] if arguments else None
        if not isinstance(loss, Tensor):  # DeepSpeed's engine comes first
            loss = next((own for own in arguments[1:2] if isinstance(own, Tensor)), None)
        if not self._reporter:
            if loss is None:
                return False
            self._attach(on_default_group(loss.device))
        if not self.loop.backward():
            return False
        if self._step <= _MEMORY_STEP or self._tracer.step.traced:
            self._look_around(loss)
        if loss is not None and type(loss := torch_private.local_part(loss)) is Tensor and loss.numel() == 1:
            self._tracer.note_loss(loss, 0)
        return True

    def _look_around(self, loss: Tensor | None) -> None:
        job, main = self._job, self._job.models.main
        if self._step == 0:
            job.note(framework=framework_in_use(main))
        if self._loader and self.loop.has_loader:
            job.note(loader_workers=self._loader[0], persistent_workers=self._loader[2])
        if not self.loop.forwards:
            self._tracer.blind_spots[_UNSEEN_FORWARD] = None
        # FSDP and DeepSpeed keep buffers that no public name leads to.
        if self._step == _MEMORY_STEP and loss is not None and main and main.wrapper in (Wrapper.DDP, Wrapper.NONE):
            self._memory = self._memory or MemoryCount()
            self._memory.before_backward(loss, job.models.trained)

    def after_backward(self, _: object) -> None:
        self.loop.backward_done()
        if self._updated_in_backward:
            self._updated_in_backward = False
            self._end_step()

    def before_update(self, optimizer: Any) -> bool:
        if id(optimizer) not in self._job.optimizers:
            self._job.note_optimizer(optimizer)
        self._updated_in_backward |= self._tracer.phase == loop.BACKWARD
        nested = self._updating not in (None, id(optimizer)) and self._tracer.phase == loop.OPTIMIZER
        if nested or not self.loop.update():
            return False
        self._updating = id(optimizer)
        if self._memory:
            self._memory.before_update(self._job.models.trained)
        return True

    def after_update(self, optimizer: Any) -> None:
        if self._updating != (key := id(optimizer)):
            return
        self._updating = None
        if self._memory:  # a closure makes the gradients only now
            self._memory.before_update(self._job.models.trained)
        # Which optimizers take turns shows only after the first has ended step 0.
        goes_on = self._step == 1 and self._optimizers.is_new(key)
        trained = self._reporter and (goes_on or self.loop.forwards or self.loop.backwards)
        ends_step = self._optimizers.ends_step(key, self._step) and bool(trained)
        self.loop.updated(ends_step=ends_step)
        if goes_on:
            self._tracer.step.number = self._step = 0
        if ends_step:
            self._end_step()

    def on_scaler_update(self, _: object) -> None:
        """torch has no hook for a step that is skipped."""
        if self.loop.awaits_update:
            self._end_step()

    def on_shadowed(self, hook: Any) -> None:
        """Under `join`, a rank without data answers the others' micro-batches. Its count of steps must keep up."""
        if (main := self._job.models.main) and hook.ddp is main.outer:
            self._shadowed += 1
            if self._shadowed % self._job.accumulate == 0:
                self._tracer.restart()
                self._next_step()

    def _end_step(self) -> None:
        assert self._reporter
        if self._tracer.step.traced:
            self._end_traced_step(self._reporter)
        self._tracer.end_step()
        self._ended = self._step
        if self._step == 0:
            self._reporter.pair_with_other_ranks()
        if self._step < _FIRST_TRACED:
            self._reporter.wake()
        self._next_step()

    def _end_traced_step(self, reporter: Reporter) -> None:
        step, job = self._tracer.step, self._job
        if not self._knows_buckets and job.models.trained:
            for model in job.models.trained:
                model.learn_buckets()
            self._number_buckets()
            # The buckets of several models are numbered apart only from now on.
            step.provisional = not self._knows_buckets or sum(own.has_reducer for own in job.models.trained) > 1
            job.changed = True
        if reporter.world_size > 1 and self._is_sampled() and (weights := job.replicated_weights()):
            step.weights = fingerprints.sample_weights(weights)
        if self._memory:
            reporter.tell(self._memory.close(job.models.trained, job.optimizers.values()))
            self._memory = None
        if self._step == _FIRST_TRACED - 1:
            self._sampling.collectives = len(step.collectives)
        self._hooks.patch_frameworks()

    def _next_step(self) -> None:
        if self._marking_gradients:
            self._marking_gradients = False
            self._gradient_hooks.close()
        self._step += 1
        self.loop.begin_step()
        self._tracer.begin_step(self._step, traced=self._sampling.is_traced(self._step), phase=loop.OWN_CODE)

    @property
    def saw_training(self) -> bool:
        return bool(self._step or self._failed)

    def finish(self, error: BaseException | None = None) -> None:
        if self not in _ACTIVE:
            return
        _ACTIVE.discard(self)
        with self._exit:
            if error:
                self._job.note(error=f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}".rstrip(": "))
            self.guarded(self._end_last_step)
            self._tracer.stop()
            if self._reporter:
                try:  # after an exception the device may never get to the end of its queue
                    self._reporter.close(wait=not error, whole=lambda: not self._failed)
                except OSError as problem:
                    self.fail(problem)

    def _end_last_step(self) -> None:
        """What came after it is part of it."""
        if self._ended == self._step - 1 and self._tracer.in_step:
            self.loop.finish()
            self._tracer.step.number = self._step - 1
            self._tracer.end_step()

    def leave_to_parent(self) -> None:
        """In a forked process, such as a DataLoader's worker. One that has not begun to train may be a rank."""
        if self._reporter:
            _ACTIVE.discard(self)
            self._tracer.stop()


def _after_fork() -> None:
    for recorder in list(_ACTIVE):
        recorder.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
