"""A workload's Profile under any batch size, precision and checkpointing, from its shapes."""

import bisect
import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from dplab import workloads
from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.costs.gpus import Gpu
from dplab.simulation.profile import ROOT, Profile, Update
from dplab.simulation.shapes.counter import Counter
from dplab.simulation.shapes.kernels import Kernels
from dplab.simulation.shapes.repeats import Passes, Repeats, chained
from dplab.simulation.shapes.segments import Segments, as_pass
from dplab.timeline.observations import ModelDescription
from dplab.tracing import graphs, torch_private
from dplab.tracing.fingerprints import tensors_in
from dplab.training.batches import Batches, map_tensors
from dplab.training.blocks import checkpointed, find_blocks
from dplab.training.model import TORCH_DTYPES, build_module, cast_inputs, describe, trainable
from dplab.training.step import scalar_loss

_CLIP_PASSES = 3
_COUNTS = ("flops", "recomputed_flops", "ms_at_peak")


def _without_weights(module: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(own): own.to("meta") for own in module.buffers()}
    memo |= {id(own): nn.Parameter(own.detach().to("meta"), own.requires_grad) for own in module.parameters()}
    return copy.deepcopy(module, memo)


class ShapeProfiler:
    def __init__(self, given: Workload | str, gpu: Gpu, device: str) -> None:
        workloads.check(given)
        sizes_for = "cpu" if device == "cpu" else "meta"
        self.workload = workloads.create(given, sizes_for) if isinstance(given, str) else given
        self.gpu, self._device, self._counter = gpu, device, Counter(gpu)
        with torch.random.fork_rng([]):
            try:
                with torch.device("meta"):
                    module = build_module(self.workload)
            except RuntimeError as error:
                if "from_pretrained" not in str(error):  # which insists on its weights
                    raise
                module = build_module(self.workload)
        is_ours = module is not self.workload.model and all(own.is_meta for own in module.parameters())
        self.module = module if is_ours else _without_weights(module)
        self._profiles: dict[Any, Profile] = {}
        self._repeats: dict[Any, Repeats | None] = {}
        self._descriptions: dict[Any, ModelDescription] = {}

    @property
    def notes(self) -> list[str]:
        return [f"{name} is priced by its bytes alone, so the time is too low." for name in self._counter.unknown]

    @property
    def has_batch_norm(self) -> bool:
        return any("BatchNorm" in type(own).__name__ for own in self.module.modules())

    def description(self, settings: Settings) -> ModelDescription:
        if settings.blocks not in self._descriptions:
            self._descriptions[settings.blocks] = describe(self.module, self.workload.name, settings.blocks)
        return self._descriptions[settings.blocks]

    def profile(self, settings: Settings) -> Profile:
        if (key := (settings.compute, settings.max_grad_norm)) not in self._profiles:
            with torch.random.fork_rng([]), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
                self._profiles[key] = self._profile(settings)
        return self._profiles[key]

    def _profile(self, settings: Settings) -> Profile:
        real, samples = Batches(self.workload, 0, 1, settings, torch.device("cpu")).next()
        batch, model = map_tensors(real, self._counter.on_meta), self.description(settings)
        try:
            with self._prepared(settings) as blocks:
                passes = self._passes(batch, blocks, settings)
        except (RuntimeError, NotImplementedError) as error:
            raise ValueError(
                f"The model cannot run on shapes alone ({str(error).splitlines()[0]}). Remove what depends on its "
                "weights' values, such as .item() or routing, or measure a smaller one with lab.run."
            ) from error
        forward, backward = as_pass(passes.forward), as_pass(passes.backward)
        if unused := sorted(set(range(len(model.parameters))) - set(backward.gradients)):
            raise ValueError(
                f"No gradient reached {model.parameters[unused[0]].name}; freeze it with requires_grad_(False)."
            )
        buffers: dict[torch.dtype, int] = {}
        for own in self.module.buffers():
            buffers[own.dtype] = buffers.get(own.dtype, 0) + own.nbytes
        counts: dict[str, Any] = {
            name: sum(getattr(own, name) for own in passes.forward + passes.backward) for name in _COUNTS
        }
        update = self._update
        clip_ms = _CLIP_PASSES * sum(own.nbytes for own in model.parameters) * self.gpu.ms_per_byte
        return Profile(
            device=self._device,
            parameters=model.parameters,
            frozen=model.frozen,
            forward=forward,
            backward=backward,
            update=update._replace(ms=update.ms + clip_ms * bool(settings.max_grad_norm)),
            copy_ms_per_byte=self.gpu.copy_ms_per_byte,
            samples=samples,
            tokens=self._tokens(real),
            **counts,
            lookups=passes.lookups,
            buffer_bytes=list(buffers.values()),
            other_bytes=sum(buffers.values()) + sum({id(own): own.nbytes for own in tensors_in(real)}.values()),
        )

    def _tokens(self, batch: Any) -> int:
        is_text = any(isinstance(own, nn.Embedding) for own in self.module.modules())
        first = next(tensors_in(batch), None)
        return (
            first.numel() if is_text and first is not None and first.dim() == 2 and not first.is_floating_point() else 0
        )

    @contextmanager
    def _prepared(self, settings: Settings) -> Iterator[list[nn.Module]]:
        blocks = find_blocks(self.module, settings.blocks)
        with ExitStack() as undo:
            undo.enter_context(checkpointed(self.module, blocks, settings.activation_checkpointing))
            if dtype := TORCH_DTYPES.get(settings.param_dtype):
                for own in (own for own in self.module.parameters() if own.is_floating_point()):
                    undo.callback(setattr, own, "data", own.data)
                    own.data = torch.empty_like(own, dtype=dtype)
                for unit in (self.module, *blocks):
                    undo.enter_context(cast_inputs(unit, dtype))
            yield blocks

    def _passes(self, batch: Any, blocks: list[nn.Module], settings: Settings) -> Passes:
        run = partial(self._run, batch, blocks, settings)
        if settings.blocks not in self._repeats:
            with chained(blocks) as chain:
                passes = run()
            found = Repeats.of(passes, chain, self.description(settings).parameters)
            self._repeats[settings.blocks] = None
            with found.skipping(blocks), suppress(Exception):  # a later block may need what a skipped one has stored
                if found.rows and found.reproduces(run(), passes):
                    self._repeats[settings.blocks] = found
            return passes
        if not (repeats := self._repeats[settings.blocks]):
            return run()
        with repeats.skipping(blocks):
            passes = run()
        return repeats.filled_in(passes) or run()

    def _run(self, batch: Any, blocks: list[nn.Module], settings: Settings) -> Passes:
        counter, kernels = self._counter, Kernels(self._device, TORCH_DTYPES.get(settings.autocast))
        segments = Segments(counter)
        # Autograd numbers its nodes as forward makes them, which tells the block of each in backward.
        firsts, owners = [torch_private.next_node_number()], [ROOT]

        def enter(block: int, *_: object) -> None:
            if not torch_private.inside_autograd():
                segments.enter(block)
                firsts.append(torch_private.next_node_number())
                owners.append(block)

        def follow_node() -> None:
            if 0 < (position := bisect.bisect_right(firsts, torch_private.current_node_number())) < len(firsts):
                segments.enter(owners[position - 1])

        def on_gradient(index: int, parameter: Tensor) -> None:
            parameter.grad = None
            segments.cut(index, parameter.nbytes)

        with ExitStack() as hooks, kernels, counter:
            for number, block in enumerate(blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, number)))
                hooks.enter_context(block.register_forward_hook(partial(enter, ROOT)))
            for index, own in enumerate(trainable(self.module).values()):
                hooks.enter_context(own.register_post_accumulate_grad_hook(partial(on_gradient, index)))
            loss = scalar_loss(self.workload.loss(self.module, batch))
            described = zip(trainable(self.module).values(), self.description(settings).parameters, strict=True)
            tables = [(index, own) for index, (own, about) in enumerate(described) if about.table]
            uses = graphs.uses_of_tables(loss, tables)
            cached = [kernels.cached_bytes(block) for block in blocks]
            kernels.cache = None
            firsts.append(torch_private.next_node_number())
            forward, segments = segments.finish(), Segments(counter)
            counter.before_operator = follow_node
            hooks.callback(setattr, counter, "before_operator", None)
            # As an edge, or `kernels` would be off while checkpointed layers run again.
            torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
            backward = segments.finish()
        return Passes(forward, backward, cached, [own.counted() for own in uses])

    @cached_property
    def _update(self) -> Update:
        weights, counter = list(trainable(self.module).values()), self._counter
        optimizer = (self.workload.optimizer or torch.optim.AdamW)(list(self.module.parameters()))
        fused = any(group.get("fused") for group in optimizer.param_groups)
        for group in optimizer.param_groups:  # torch chooses by the device, and has no fused kernel for meta
            if "foreach" in group and (fused or group["foreach"] is None):
                group.update(foreach=fused or self._device == "cuda", fused=None, capturable=False)
        for own in weights:
            own.grad = torch.empty_like(own)
        try:
            counter.any_scalar = True
            with counter:
                before = counter.live
                optimizer.step()
                ms, held, counter.peak = counter.ms, counter.live, counter.live
                optimizer.step()
        except (RuntimeError, NotImplementedError, TypeError) as error:
            raise ValueError(
                f"{type(optimizer).__name__} cannot step on shapes alone ({str(error).splitlines()[0]}); "
                "estimate with one of torch's optimizers that keeps as much state."
            ) from error
        finally:
            counter.any_scalar = False
            self.module.zero_grad()
        total, largest = sum(own.nbytes for own in weights), max(own.nbytes for own in weights)
        state, temporaries = (held - before) / total, counter.peak - held
        if fused:  # it reads the gradients, and reads and writes the rest, once
            return Update((3 + 2 * state) * total * self.gpu.ms_per_byte, state)
        if any(group.get("foreach") for group in optimizer.param_groups):
            return Update(counter.ms - ms, state, temporaries=temporaries / total)
        return Update(counter.ms - ms, state, temporaries_of_largest=temporaries / largest)
