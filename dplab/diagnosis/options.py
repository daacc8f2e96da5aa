"""How each framework spells the settings that fixes name. The first of each is plain PyTorch's."""

from dplab.search.hooks import compression_hook
from dplab.timeline.metadata import Observed

BF16_HOOK = compression_hook("bf16")
_ARGUMENTS = " to TrainingArguments"
_HANDLER = "pass kwargs_handlers=[DistributedDataParallelKwargs({})] to Accelerator"
_STRATEGY = "pass strategy=DDPStrategy({}) to the Trainer"
SPELLINGS = {
    "workers": {"": "give the DataLoader num_workers={}", "Trainer": "pass dataloader_num_workers={}" + _ARGUMENTS},
    "fork": {"": 'multiprocessing_context="fork"', "Trainer": 'dataloader_multiprocessing_context="fork"'},
    "persistent_workers": {
        "": "give the DataLoader persistent_workers=True",
        "Trainer": "pass dataloader_persistent_workers=True" + _ARGUMENTS,
    },
    "find_unused": {
        "": "leave find_unused_parameters out",
        "Trainer": f"pass ddp_find_unused_parameters=False{_ARGUMENTS} (Trainer turns it on by default)",
        "Lightning": 'use strategy="ddp", without find_unused_parameters',
        "Accelerate": "leave find_unused_parameters out of DistributedDataParallelKwargs",
    },
    "buffers": {
        "": "pass forward_sync_buffers=False",
        "Trainer": "pass ddp_broadcast_buffers=False" + _ARGUMENTS,
        "Lightning": _STRATEGY.format("broadcast_buffers=False"),
        "Accelerate": _HANDLER.format("broadcast_buffers=False"),
    },
    "cap": {
        "": "pass bucket_cap_mb={}",
        "Trainer": "pass ddp_bucket_cap_mb={}" + _ARGUMENTS,
        "Lightning": _STRATEGY.format("bucket_cap_mb={}"),
        "Accelerate": _HANDLER.format("bucket_cap_mb={}"),
        "DeepSpeed": "set reduce_bucket_size in its config to the elements of {} MiB",
    },
    "no_sync": {
        "": "put forward and backward of all but the last micro-batch inside `with model.no_sync():`",
        "Trainer": "leave the accumulation to gradient_accumulation_steps, without sync_each_batch",
        "Lightning": "use accumulate_grad_batches, or `with optimizer.toggled_model(sync_grad=...):`",
        "Accelerate": "put forward and backward inside `with accelerator.accumulate(model):`, without sync_each_batch",
    },
    "accumulate": {
        "": "accumulate more micro-batches under no_sync",
        "Trainer": "raise gradient_accumulation_steps",
        "Lightning": "raise accumulate_grad_batches",
        "Accelerate": "raise gradient_accumulation_steps",
        "DeepSpeed": "raise gradient_accumulation_steps",
    },
    "bf16_gradients": {
        "": f"call model.register_comm_hook(None, {BF16_HOOK})",
        "Trainer": "set trainer.accelerator.ddp_handler.comm_hook = accelerate.DDPCommunicationHookType.{}",
        "Lightning": _STRATEGY.format(f"ddp_comm_hook={BF16_HOOK}"),
        "Accelerate": _HANDLER.format("comm_hook=DDPCommunicationHookType.{}"),
        "DeepSpeed": 'set "communication_data_type": "bf16"',
        "FSDP": "set reduce_dtype=torch.bfloat16 in the mixed-precision policy",
    },
    "save_less": {
        "": "save less often, or in the background with torch.distributed.checkpoint.async_save",
        "Trainer": "raise save_steps",
        "Lightning": "raise ModelCheckpoint's every_n_train_steps, or pass plugins=[AsyncCheckpointIO()]",
        "Accelerate": "call save_state less often",
        "DeepSpeed": "call save_checkpoint less often",
    },
    "evaluate_less": {
        "": "evaluate less often, or on fewer samples",
        "Trainer": "raise eval_steps or per_device_eval_batch_size, or evaluate on fewer samples",
        "Lightning": "raise val_check_interval, or set limit_val_batches",
    },
    "log_less": {
        "": "do it less often, or in a background thread",
        "Trainer": "if it is a callback's logging, raise logging_steps; else do it less often, or in the background",
        "Lightning": "if it is logging, raise log_every_n_steps; else do it less often, or in the background",
    },
    "metrics": {
        "": "join metrics in one tensor, and reduce it every few steps",
        "Lightning": "log with on_step=False or without sync_dist=True",
        "Accelerate": "call gather or reduce on one tensor, every few steps",
    },
    "equal_lengths": {
        "": "group samples by length",
        "Trainer": 'group samples by length (train_sampling_strategy="group_by_length")',
    },
    "fused": {"": "pass fused=True to an optimizer that has it", "Trainer": 'use optim="adamw_torch_fused"'},
    "no_sharding": {
        "": "use DistributedDataParallel",
        "Trainer": "leave fsdp and deepspeed out of TrainingArguments",
        "Lightning": 'use strategy="ddp"',
        "Accelerate": "choose distributed_type MULTI_GPU",
    },
    "keep_gathered": {
        "": "pass reshard_after_forward=False",
        "FSDP1": "use ShardingStrategy.SHARD_GRAD_OP",
        "DeepSpeed": 'set "stage": 2 under zero_optimization',
    },
    "sampler": {
        "": "give the DataLoader a DistributedSampler, or seed the data by rank",
        "Lightning": "keep use_distributed_sampler=True; an IterableDataset must split itself by rank",
        "Accelerate": "pass the DataLoader through accelerator.prepare",
    },
}


def spelled(observed: Observed, setting: str, value: object = "") -> str:
    """A wrapper's own settings hold under any framework."""
    spellings = SPELLINGS[setting]
    wrapper = observed.wrapper.replace("HSDP", "FSDP2")
    by_wrapper = [own for own in spellings if own and wrapper.startswith(own)]
    return spellings.get(by_wrapper[0] if by_wrapper else observed.framework, spellings[""]).format(value)
