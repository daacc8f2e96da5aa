"""Recording a training loop that dplab does not run."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from dplab.config.settings import Settings
from dplab.recording.writer import RankWriter
from dplab.timeline.observations import BucketLayout
from dplab.tracing import fingerprints, torch_private
from dplab.tracing.c10d_patch import GradientGroup, tapped
from dplab.tracing.instruments import Instruments, hardware_of_this_job
from dplab.tracing.progress import RankProgress
from dplab.tracing.records import StepRecord
from dplab.tracing.tracer import GRADIENT_SAMPLING, StepTracer
from dplab.training.model import describe, trainable

_GRADIENTS_SAMPLED_UNTIL = 8 * GRADIENT_SAMPLING
_MOST_PHASES = 30_000  # in a step; more mean that the optimizer is not the one that steps


@contextmanager
def record(model: nn.Module, optimizer: Any, folder: str | PathLike[str]) -> Iterator[None]:
    """Time each step of the loop inside, into a new recording in `folder`, for `dplab.load`.

    `model` is the DistributedDataParallel or FSDP2 model that the loop calls, compiled or not.
    A fault of the recorder ends the recording with one line on stderr; training goes on.
    """
    wrapper = torch_private.uncompiled(model)
    if not isinstance(wrapper, DistributedDataParallel | FSDPModule):
        raise TypeError(
            f"record got a {type(wrapper).__name__}; pass the model after DistributedDataParallel(...), "
            "fully_shard(...) or accelerator.prepare(...), in a job started by torchrun."
        )
    if isinstance(wrapper, DistributedDataParallel) and wrapper.process_group.size() != dist.get_world_size():
        raise ValueError("This DistributedDataParallel spans only some of the ranks; record needs it to span all.")
    stepping = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wraps the real one
    if not isinstance(stepping, torch.optim.Optimizer):
        raise TypeError(f"record got a {type(optimizer).__name__} as the optimizer; pass the one that the loop steps.")
    recorder = _Recorder(wrapper)
    with ExitStack() as attached:
        recorder.guarded(recorder.attach)(attached, model, stepping, Path(folder).expanduser())
        try:
            yield
        finally:
            recorder.guarded(recorder.finish)()


class _Recorder:
    """Turns the loop's calls into the phases of a step, which ends with the optimizer's."""

    def __init__(self, wrapper: Any) -> None:
        self._ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self._module = torch_private.uncompiled(self._ddp.module) if self._ddp else wrapper
        self._parameters = list(trainable(self._module).values())
        self._failed = self._trained = self._evaluating = self._knows_buckets = False
        self._step = 0
        self._sampling = ExitStack()

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def safely(*arguments: Any) -> None:
            if self._failed:
                return
            try:
                function(*arguments)
            except Exception as error:
                self._failed = True
                with suppress(Exception):  # the disk that is full may hold stderr too
                    print(
                        f"dplab.record stopped on rank {dist.get_rank()}, training goes on: {error!r}", file=sys.stderr
                    )
                with suppress(Exception):
                    self._tracer.in_step = False
                    self._writer.close(whole=False)

        return torch.compiler.disable(safely)

    def attach(self, stack: ExitStack, model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        ddp, device = self._ddp, self._parameters[0].device
        hardware = hardware_of_this_job(device)
        self._instruments = instruments = Instruments(device, hardware.backend)
        self._tracer = tracer = StepTracer(instruments.clock, instruments.lane, RankProgress.private())
        settings = Settings(**torch_private.options_of(ddp)) if ddp else Settings(strategy="zero3")
        # No notes: the loop may yet switch the model to training.
        self._writer = RankWriter(folder, describe(self._module, None).facts(hardware, settings, notes=()))

        stack.enter_context(tapped(tracer, all_reduces_are_buckets=bool(ddp and torch_private.hook_of(ddp))))
        stack.callback(self._sampling.close)
        if ddp:
            real, group = (
                ddp.process_group,
                _UncompiledGroup(ddp.process_group, tracer, for_ddp=not torch_private.hook_of(ddp)),
            )
            torch_private.set_process_group(ddp, group)
            stack.callback(torch_private.set_process_group, ddp, real)
        else:
            stack.enter_context(instruments.clock.watching_waits(tracer.blocking))
        for hook in (
            model.register_forward_pre_hook(self.guarded(self._before_forward), prepend=True, with_kwargs=True),
            model.register_forward_hook(self.guarded(self._after_forward)),
            optimizer.register_step_pre_hook(self.guarded(self._before_optimizer)),
            optimizer.register_step_post_hook(self.guarded(self._end_step)),
        ):
            stack.callback(hook.remove)
        # torch has no hook for the start of backward, which is where the loss ends, nor for a step that is skipped.
        stack.enter_context(self._around(torch.autograd, "backward", self._before_backward, self._after_backward))
        stack.enter_context(self._around(torch.GradScaler, "update", lambda: None, self._end_step))
        stack.enter_context(self._watching_samplers())
        self._depth = 0
        self._begin_step()

    def _around(self, owner: object, name: str, before: Callable[[], None], after: Callable[[], None]) -> Any:
        real, before, after = getattr(owner, name), self.guarded(before), self.guarded(after)

        @functools.wraps(real)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            if self._depth:  # as when checkpointing calls backward inside backward
                return real(*arguments, **keywords)
            before()
            self._depth += 1
            try:
                result = real(*arguments, **keywords)
            finally:
                self._depth -= 1
            after()
            return result

        return patch.object(owner, name, watched)

    def _watching_samplers(self) -> Any:
        real, epochs = DistributedSampler.__iter__, weakref.WeakKeyDictionary[Any, int]()

        def note(sampler: Any) -> None:
            if epochs.get(sampler) == sampler.epoch:
                self._writer.builder.update(settings=self._writer.builder.known.settings.changed(set_epoch=False))
            epochs[sampler] = sampler.epoch

        return patch.object(
            DistributedSampler, "__iter__", lambda sampler: (self.guarded(note)(sampler), real(sampler))[1]
        )

    def _begin_step(self) -> None:
        self._trained = False
        self._sampling.close()
        self._tracer.begin_step(self._step)
        self._tracer.enter("data")

    def _before_forward(self, model: nn.Module, arguments: Any, keywords: Any) -> None:
        tracer = self._tracer
        if not torch.is_grad_enabled() or self._depth:
            return
        if (self._evaluating and model.training and not self._trained) or tracer.phases > _MOST_PHASES:
            self._leave_out_what_went_before()
        self._evaluating = not model.training
        if tracer.phase == "forward":
            return
        if tracer.phase == "clip":  # no optimizer came, so that was the next micro-batch being fetched
            tracer.rename_phase("data")
        elif not self._trained:
            tracer.note_batch(fingerprints.sample_batch((arguments, keywords)))
            due = self._step % GRADIENT_SAMPLING == 1 and self._step < _GRADIENTS_SAMPLED_UNTIL
            if self._ddp and due:
                self._sampling.enter_context(tracer.marking_gradients(self._parameters))
        tracer.count(None, fingerprints.leading_size((arguments, keywords)))
        tracer.enter("forward")

    def _after_forward(self, *_: Any) -> None:
        if not torch.is_grad_enabled() and self._tracer.phase == "data" and not self._trained:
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
        tracer, ddp = self._tracer, self._ddp
        if ddp and not self._knows_buckets:
            self._knows_buckets = torch_private.has_final_buckets(ddp)
            if self._knows_buckets:
                self._writer.take(BucketLayout.of(torch_private.bucket_members(ddp), self._parameters))
            else:
                tracer.mark_provisional()
        if ddp and self._step % GRADIENT_SAMPLING == 1:
            tracer.note_weights(fingerprints.sample_weights(self._parameters))
        tracer.end_step(self._instruments.memory.read())
        if tracer.reading_is_due():
            self._write()
        self._step += 1
        self._begin_step()

    def _write(self, *, wait: bool = False) -> None:
        for record in self._tracer.finished_steps(wait=wait):
            if record.step in (0, 1) or record.gradients:
                self._learn_settings(record)
            self._writer.take(record)

    def _learn_settings(self, record: StepRecord) -> None:
        """What the loop does, and no object says."""
        backwards = {index for index, (name, _) in enumerate(record.phases) if name == "backward"}
        reducing = {phase for _, phase, _, bucket, *_ in record.collectives if bucket >= 0}
        settings = self._writer.builder.known.settings
        changes: dict[str, Any] = {"accumulate": len(backwards)}
        changes["no_sync"] = len(reducing) <= 1 and not (settings.static_graph and len(backwards) > 1)
        if not self._ddp:
            regathers = any(kind == "all_gather" and phase in backwards for kind, phase, *_ in record.collectives)
            changes["strategy"] = "zero3" if regathers else "zero2"
        self._writer.builder.update(settings=settings.changed(**changes))

    def finish(self) -> None:
        self._tracer.in_step = False
        # After an exception the device may never get to the end of its queue.
        self._write(wait=sys.exception() is None)
        self._writer.close()


class _UncompiledGroup(GradientGroup):
    """A compiled DistributedDataParallel broadcasts its buffers where the compiler is watching."""

    broadcast = torch.compiler.disable(GradientGroup.broadcast)
