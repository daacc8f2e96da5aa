"""Settings as source text for the user's own script."""

import inspect
import textwrap

from dplab.config.settings import Settings
from dplab.search.hooks import POWERSGD_HELPER, compression_hook
from dplab.timeline.observations import Structure
from dplab.units import FULL_DTYPES
lazy from dplab.training.selective import keep_every_other_product

_DEVICE = "next(model.parameters()).device.type"


class _Source:
    def __init__(self) -> None:
        self.imports = ["import torch"]
        self.helpers: list[str] = []
        self.body: list[str] = []
        self.remarks: list[str] = []


def wrapping_code(settings: Settings, structure: Structure) -> str:
    if not (settings.spec.bucket_order == "ddp" or settings.spec.sharder == "fsdp"):
        raise ValueError(f"There is no code for {settings.strategy}, which is not torch's own; see docs/strategies.md.")
    source = _Source()
    if settings.activation_checkpointing or settings.spec.sharder:
        source.body.append(f"blocks = {structure.blocks}")
    if settings.activation_checkpointing:
        _checkpoint(source, settings, structure)
    if settings.autocast:
        device = '"cuda" if torch.cuda.is_available() else "cpu"' if settings.spec.sharder else _DEVICE
        source.body.append(
            f"model.forward = torch.autocast({device}, torch.{FULL_DTYPES[settings.autocast]})(model.forward)"
        )
        source.remarks.append("A loss outside the model belongs under the same torch.autocast.")
        source.remarks += ["fp16 needs a torch.GradScaler."] * (settings.autocast == "fp16")
    (_shard if settings.spec.sharder else _replicate)(source, settings)
    if settings.fused_optimizer:
        source.remarks.append("Pass fused=True to the optimizer.")
    if settings.max_grad_norm:
        source.remarks.append(f"Clip the gradients' norm to {settings.max_grad_norm:g}.")
    if settings.batch_size:
        alone = ", and do not accumulate" * (settings.accumulate == 1)
        source.remarks.append(f"Give each rank micro-batches of {settings.batch_size:,}{alone}.")
    if settings.accumulate > 1:
        quiet = "`model.set_requires_gradient_sync(False)`" if settings.spec.sharder else "`with model.no_sync():`"
        under = f", all but the last under {quiet}" if settings.no_sync else ", each with its own reduction"
        source.remarks.append(f"Accumulate {settings.accumulate:,} in a step{under}.")
    remarks = "\n".join(f"# {line}" for line in textwrap.wrap(" ".join(source.remarks), 110))
    wrap = "def wrap(model):\n" + textwrap.indent("\n".join([*source.body, "return model"]), "    ")
    return (
        "\n\n\n".join(
            [
                "\n".join(sorted(source.imports, key=lambda line: "dplab" in line)),
                *source.helpers,
                f"{remarks}\n{wrap}".lstrip(),
            ]
        )
        + "\n"
    )


def _checkpoint(source: _Source, settings: Settings, structure: Structure) -> None:
    selective = settings.activation_checkpointing == "selective"
    names = "CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts" if selective else "checkpoint"
    source.imports = ["from functools import partial\n", *source.imports, f"from torch.utils.checkpoint import {names}"]
    if selective:
        source.imports.insert(0, "from typing import Any")
        source.helpers.append(inspect.getsource(keep_every_other_product).strip())
    if structure.has_cache:
        source.body += ["for module in model.modules():", '    if hasattr(module, "config"):']
        source.body.append("        module.config.use_cache = False")
    options = ", context_fn=keep_every_other_product" * selective
    source.body += [
        "for block in blocks:",
        f"    block.forward = partial(checkpoint, block.forward, use_reentrant=False{options})",
    ]


def _replicate(source: _Source, settings: Settings) -> None:
    source.imports.append("from torch.nn.parallel import DistributedDataParallel")
    source.remarks.append("Move the model to its GPU first.")
    if settings.compile:
        source.body.append(f"model = torch.compile(model, backend={settings.compile!r})")
    if settings.split_embeddings:
        source.imports.append("\nimport dplab")
        source.body.append("dplab.split_embeddings(model)")
    options = "".join(f", {name}={value!r}" for name, value in settings.ddp_kwargs().items())
    source.body.append(f"model = DistributedDataParallel(model{options})")
    if half := settings.gradient_dtype:
        source.imports.append(
            f"from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import {half}_compress_hook"
        )
        source.body += ["# Under its own name, DDP refuses the bf16 hook without NCCL."] * (half == "bf16")
        source.body.append(f"model.register_comm_hook(None, {compression_hook(half)})")
    if settings.powersgd_rank:
        source.imports.insert(0, "from concurrent.futures import ThreadPoolExecutor\n")
        source.imports.append(
            "from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook"
        )
        source.helpers.append(POWERSGD_HELPER)
        source.body.append(f"register_powersgd(model, rank={settings.powersgd_rank})")
    if settings.spec.stage == 1:
        source.remarks.append(
            "Make the optimizer with torch.distributed.optim.ZeroRedundancyOptimizer(model.parameters(), its_class, "
            "parameters_as_bucket_view=True)."
        )


def _shard(source: _Source, settings: Settings) -> None:
    source.imports += [
        "from torch.distributed.device_mesh import init_device_mesh",
        "from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard",
    ]
    source.remarks.append("Pass the model on the CPU, and make the optimizer afterwards.")
    shape = "(ranks,)"
    if size := settings.shard_size or (settings.spec.hybrid and settings.shards(2**16)):
        shape = f'(ranks // {size}, {size}), mesh_dim_names=("replicate", "shard")'
    dtypes = {name: FULL_DTYPES.get(getattr(settings, name)) for name in ("param_dtype", "reduce_dtype")}
    source.body += [
        "ranks = torch.distributed.get_world_size()",
        f'mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", {shape})',
        f"policy = MixedPrecisionPolicy({', '.join(f'{name}=torch.{own}' for name, own in dtypes.items() if own)})",
        "for block in blocks:",
        f"    fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward={settings.spec.stage == 3})",
        "fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)",
    ]
