"""The calls of torch and of the frameworks that are a loop's events."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler

from dplab.recording.loop import CHECKPOINT, EVALUATION
from dplab.tracing import torch_private
from dplab.tracing.patches import Gate, Patches

if TYPE_CHECKING:
    from dplab.recording.recorder import Recorder

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
# Each is patched once its module has been imported, if that version has it. Where users import a function by name,
# this is the one that it calls.
FRAMEWORK_CALLS = {
    "torch.serialization:_save": CHECKPOINT,
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict": CHECKPOINT,
    "safetensors.torch:serialize_file": CHECKPOINT,
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": CHECKPOINT,
    "transformers.trainer:Trainer._save_checkpoint": CHECKPOINT,
    "transformers.trainer:Trainer.evaluate": EVALUATION,
    "accelerate.accelerator:Accelerator.save_state": CHECKPOINT,
    **{f"{package}.trainer.trainer:Trainer.save_checkpoint": CHECKPOINT for package in _LIGHTNING},
    **{f"{package}.loops.evaluation_loop:_EvaluationLoop.run": EVALUATION for package in _LIGHTNING},
    "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint": CHECKPOINT,
    "deepspeed.runtime.engine:DeepSpeedEngine.backward": "backward",  # it reduces after autograd has returned
    "deepspeed.runtime.engine:DeepSpeedEngine._take_model_step": "optimizer",
    "torch.distributed.optim.post_localSGD_optimizer:PostLocalSGDOptimizer.step": "optimizer",
}


class Hooks:
    """Classes are patched, since a hook on a model or an optimizer would go into its copies and pickles."""

    def __init__(self, patches: Patches, recorder: Recorder) -> None:
        self._patches, self._gate = patches, Gate()
        self._waiting = dict(FRAMEWORK_CALLS)
        event, loop = recorder.event, recorder.loop
        before_update, after_update = event(recorder.before_update), event(recorder.after_update)
        backward = partial(self._around, event(recorder.before_backward), event(recorder.after_backward))
        resume = event(lambda *_: loop.resume())
        self._arounds = {
            CHECKPOINT: self._around(event(lambda *_: loop.pause(CHECKPOINT)), resume),
            EVALUATION: self._around(event(lambda *_: loop.pause(EVALUATION)), resume),
            "backward": backward(),
            "optimizer": self._around(
                lambda arguments, _: before_update(arguments[0]), lambda own: after_update(own[0]), calls_models=True
            ),
        }
        fetched = event(lambda _: loop.fetched())
        patches.listen_to_modules(self._gate, self._around(event(recorder.before_call), event(recorder.after_call)))
        for owner, name, around in (
            (torch.autograd, "backward", backward()),
            (DataLoader, "__iter__", self._around(event(recorder.before_epoch), fetched)),
            (torch_private.LOADER_ITERATOR, "__next__", self._around(event(recorder.before_fetch), fetched)),
            (torch.nn.Module, "eval", _after(event(lambda _: loop.switch_to_eval_mode()))),
            (DistributedSampler, "__iter__", _after(event(recorder.on_shuffle))),
            (torch.GradScaler, "update", _after(event(recorder.on_scaler_update))),
            (torch_private.JOIN_HOOK, "main_hook", _after(event(recorder.on_shadowed))),
        ):
            patches.wrap(owner, name, around, runs_user_code=True)
        # The compiler must stop for these, or the step would not end.
        for register, handler in (
            (register_optimizer_step_pre_hook, before_update),
            (register_optimizer_step_post_hook, after_update),
        ):
            patches.on_close(register(torch.compiler.disable(_without_result(handler))).remove)
        self.patch_frameworks()

    def patch_frameworks(self) -> None:
        """Those that have been imported since the last time."""
        for target in [own for own in self._waiting if own.partition(":")[0] in sys.modules]:
            module, _, path = target.partition(":")
            outer, _, name = path.rpartition(".")
            owner = getattr(sys.modules[module], outer, None) if outer else sys.modules[module]
            if hasattr(owner, name):
                self._patches.wrap(owner, name, self._arounds[self._waiting.pop(target)], runs_user_code=True)

    def _around(
        self, begin: Callable[..., Any], end: Callable[..., Any], *, calls_models: bool = False
    ) -> Callable[..., Any]:
        gate = self._gate

        def around(real: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if not begin(arguments, keywords):
                return real(*arguments, **keywords)
            gate.closed = not calls_models
            try:
                return real(*arguments, **keywords)
            finally:
                gate.closed = False  # also inside a model: Lightning's manual optimisation goes on to its next forward
                end(arguments)

        return around


def _after(handler: Callable[..., Any]) -> Callable[..., Any]:
    def around(real: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = real(*arguments, **keywords)
        handler(arguments[0])
        return result

    return around


def _without_result(handler: Callable[..., Any]) -> Callable[..., None]:
    def hook(optimizer: Any, *_: Any) -> None:
        handler(optimizer)

    return hook
