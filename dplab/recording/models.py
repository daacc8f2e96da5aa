"""The models that a loop calls, and how each is wrapped. None is kept alive."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dplab.config.settings import Settings
from dplab.recording.placement import Placement, Wrapper, placement_of, wrapper_of
from dplab.timeline.observations import BucketLayout
from dplab.tracing import torch_private
from dplab.tracing.sites import stack
from dplab.training.embeddings.split import is_split, row_bucket
from dplab.training.model import describe, trainable

_MOST_MODELS = 16  # that are described
_LOOPS = {"transformers.trainer": "Trainer", "lightning.pytorch": "Lightning", "pytorch_lightning": "Lightning"}


class Model:
    def __init__(self, outer: Any) -> None:
        self.wrapper = wrapper_of(outer)
        inner = outer.module if self.wrapper in (Wrapper.DDP, Wrapper.DEEPSPEED, Wrapper.FSDP1) else outer
        self._outer, self._inner = weakref.ref(outer), weakref.ref(torch_private.uncompiled(inner))
        self.has_embedding = any(isinstance(own, nn.Embedding) for own in outer.modules())
        self.sequence_first = any(getattr(own, "batch_first", None) is False for own in outer.modules())
        self.is_trained = False

    @property
    def outer(self) -> Any:
        return self._outer()

    @property
    def inner(self) -> Any:
        return self._inner()

    @property
    def is_trainable(self) -> bool:
        return self.is_trained or any(own.requires_grad for own in self.inner.parameters())

    def start_training(self) -> None:
        outer, self.is_trained = self.outer, True
        self.placement: Placement = placement_of(outer)
        self.description = describe(self.inner, torch_private.class_before_sharding(self.inner))
        self.has_reducer = self.wrapper is Wrapper.DDP and torch_private.has_reducer(outer)
        self.buckets: tuple[tuple[int, ...], ...] | None = None if self.has_reducer else ()
        self._reduced = [weakref.ref(own) for own in trainable(self.inner).values()]
        self.title, self.settings = str(self.wrapper), Settings(strategy="naive")
        if self.wrapper is Wrapper.DDP:
            self.settings = Settings(**torch_private.options_of(outer), split_embeddings=is_split(outer))
        elif self.wrapper is Wrapper.DEEPSPEED and (stage := int(outer.zero_optimization_stage())):
            self.title, self.settings = f"DeepSpeed ZeRO-{stage}", Settings(strategy=f"deepspeed-{stage}")
        elif self.wrapper in (Wrapper.FSDP1, Wrapper.FSDP2):
            self.title, self.settings = "HSDP" if self.placement.shard_size else self.title, Settings(strategy="zero3")

    @property
    def parameters(self) -> list[Tensor]:
        """Those that were trainable when it was first called."""
        return [own for reference in self._reduced if (own := reference()) is not None]

    def learn_buckets(self) -> None:
        if self.buckets is None and not self.outer:
            self.buckets = ()
        elif self.buckets is None and torch_private.has_final_buckets(self.outer):
            self.buckets = BucketLayout.of(
                [*torch_private.bucket_members(self.outer), *row_bucket(self.outer)], self.parameters
            ).members

    def replicated(self) -> dict[str, Tensor]:
        """The weights that are trained now, if all ranks should hold the same."""
        whole = self.settings.spec.stage < 3 and self.settings.spec.sharder != "fsdp" and self.placement.spans_all_ranks
        weights = trainable(self.inner) if whole and self.outer else {}
        return {name: own for name, own in weights.items() if own.device == self.placement.device}


class Models:
    def __init__(self) -> None:
        self.trained: list[Model] = []
        self.main: Model | None = None
        """The first of them that is wrapped."""
        self._by_module: dict[int, tuple[weakref.ref[nn.Module], Model]] = {}

    def of(self, module: nn.Module) -> Model | None:
        """The model that it is, or is part of. A module without weights, such as a loss or a transform, is none."""
        if known := self._by_module.get(id(module)):
            return known[1]
        if next(module.parameters(), None) is None:
            return None
        outer = next(_wrappers_in(module), None) or torch_private.uncompiled(module)
        known = self._by_module.get(id(outer))
        model = known[1] if known else Model(outer)
        parts = [module] if known else [module, *outer.modules()]
        for part in parts:
            if (earlier := self._by_module.get(key := id(part))) and earlier[1] in self.trained and not known:
                self.trained.remove(earlier[1])  # it has been wrapped since
            self._by_module[key] = weakref.ref(part, lambda _, key=key: self._by_module.pop(key, None)), model  # type: ignore[misc]
        return model

    def start_training(self, model: Model) -> None:
        model.start_training()
        self.trained += [model] * (len(self.trained) < _MOST_MODELS)
        self.main = min(self.trained, key=lambda own: own.wrapper is Wrapper.NONE)

    def numbered(self) -> Iterator[tuple[Model, int, int]]:
        """Each with the number of its first parameter and its first bucket."""
        parameters = buckets = 0
        for model in self.trained:
            yield model, parameters, buckets
            parameters, buckets = parameters + len(model.description.parameters), buckets + len(model.buckets or ())

    def metadata(self) -> dict[str, Any]:
        """Fields of RunMetadata."""
        names = [model.description.name for model in self.trained]
        prefixes = [f"{name}{f' {i}' * (names.count(name) > 1)}." * (len(names) > 1) for i, name in enumerate(names, 1)]
        frozen = tuple(own for model in self.trained for own in model.description.frozen)
        return {
            "workload": " + ".join(names[:3]) + " + …" * (len(names) > 3),
            "parameters": tuple(
                msgspec.structs.replace(own, name=prefix + own.name)
                for model, prefix in zip(self.trained, prefixes, strict=True)
                for own in model.description.parameters
            ),
            "frozen_bytes": sum(own.nbytes for own in frozen),
            "frozen": frozen,
            "buckets": tuple(
                tuple(first + index for index in bucket)
                for model, first, _ in self.numbered()
                for bucket in model.buckets or ()
            ),
        }


def _wrappers_in(module: nn.Module) -> Iterator[nn.Module]:
    """Compilers and frameworks put modules of their own around them."""
    return (
        own
        for own in module.modules()
        if isinstance(own, DistributedDataParallel) or torch_private.is_a(own, "DeepSpeedEngine")
    )


def framework_in_use(model: Model | None) -> str:
    """Call it from inside the loop."""
    callers = [str(frame.f_globals.get("__name__")) for frame in stack(sys._getframe())]
    if found := next((name for own, name in _LOOPS.items() for caller in callers if caller.startswith(own)), ""):
        return found
    if (accelerate := sys.modules.get("accelerate.state")) and accelerate.is_initialized():
        return "Accelerate"
    return "DeepSpeed" if model and model.wrapper is Wrapper.DEEPSPEED else ""
