"""Settings in the frameworks' words, given to the real frameworks."""

import os
from functools import partial
from unittest import mock

import accelerate
import pytest
import torch
import transformers

import dplab
from dplab.search import frameworks


@pytest.mark.parametrize("hook", [{"gradient_dtype": "bf16"}, {"powersgd_rank": 4}], ids=str)
def test_the_frameworks_accept_their_lines(hook, tmp_path, monkeypatch):
    import lightning
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    monkeypatch.chdir(tmp_path)
    changes = {"bucket_cap_mb": 2, "forward_sync_buffers": False, "gradient_as_bucket_view": True, "accumulate": 2}
    settings = dplab.Settings(**changes, **hook, batch_size=3, fused_optimizer=True, autocast="bf16")
    arguments = eval(
        frameworks.trainer(settings, "AdamW"),
        {"TrainingArguments": partial(transformers.TrainingArguments, use_cpu=True)},
    )
    assert (arguments.ddp_bucket_cap_mb, arguments.ddp_find_unused_parameters, arguments.bf16) == (2, False, True)
    assert (arguments.per_device_train_batch_size, arguments.ddp_broadcast_buffers) == (3, False)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = eval(frameworks.accelerate(settings), vars(accelerate).copy())
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert accelerator.ddp_handler.to_kwargs() == {
        "bucket_cap_mb": 2,
        "broadcast_buffers": False,
        "gradient_as_bucket_view": True,
    }
    names = vars(powerSGD_hook) | {
        "Trainer": lightning.Trainer,
        "DDPStrategy": lightning.pytorch.strategies.DDPStrategy,
    }
    trainer = eval(frameworks.lightning(settings), names)
    assert (trainer.precision, trainer.accumulate_grad_batches) == ("bf16-mixed", 2)


def test_a_real_trainer_trains_as_its_lines_say(tmp_path):
    settings = dplab.Settings(
        gradient_as_bucket_view=True, gradient_dtype="fp16", batch_size=3, accumulate=2, no_sync=False
    )
    arguments, statements = frameworks.trainer(settings), frameworks.before_trainer_trains(settings)

    def train(rank, device):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
        usual = {"use_cpu": True, "ddp_backend": "gloo", "max_steps": 6, "save_strategy": "no"}
        names = vars(accelerate) | {"TrainingArguments": partial(transformers.TrainingArguments, tmp_path, **usual)}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
        data = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 96
        with dplab.record(folder=tmp_path / "run", trace_every=1):
            trainer = transformers.Trainer(model, eval(arguments, names), train_dataset=data)
            exec("\n".join(statements), names | {"trainer": trainer})
            trainer.train()

    with dplab.Lab(2, "cpu") as lab:
        lab.call(train)
    run = dplab.load(tmp_path / "run")
    assert run.settings.gradient_as_bucket_view and not run.settings.find_unused_parameters
    last = run.spans.query("rank == 0 and step == 5 and kind == 'all_reduce' and bucket == 0")
    assert list(last["dtype"]) == ["float16"] * 2 and run.steps["samples"].max() == 6


@pytest.fixture(scope="module")
def nccl_lab4():
    with dplab.Lab(4, "cuda", "nccl") as lab:
        yield lab


@pytest.mark.gpu
@pytest.mark.parametrize(("strategy", "shard_size"), [("ddp", None), ("zero2", None), ("fsdp", None), ("hsdp", 2)])
def test_a_real_trainer_sends_what_was_planned(nccl_lab4, strategy, shard_size, tmp_path):
    half = {"autocast": "bf16"} if strategy == "ddp" else {"param_dtype": "bf16", "reduce_dtype": "bf16"}
    chosen = {
        "strategy": strategy,
        "shard_size": shard_size,
        "activation_checkpointing": "full",
        "batch_size": 2,
    } | half
    arguments = frameworks.trainer(dplab.Settings(**chosen), world_size=4)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
    model = partial(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes, vocab_size=64, use_cache=False))
    sample = dict.fromkeys(("input_ids", "labels"), torch.arange(64))

    def train(rank, device):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        usual = {"max_steps": 6, "save_strategy": "no", "disable_tqdm": True}
        names = vars(accelerate) | {"TrainingArguments": partial(transformers.TrainingArguments, tmp_path, **usual)}
        with mock.patch.dict(os.environ, LOCAL_RANK=str(device.index)), dplab.record(folder=tmp_path / "run"):
            transformers.Trainer(model(), eval(arguments, names), train_dataset=[sample] * 96).train()

    nccl_lab4.call(train)
    run, batch = dplab.load(tmp_path / "run"), {name: own[None] for name, own in sample.items()}
    workload = dplab.Workload(model, lambda *_: batch, lambda model, batch: model(**batch).loss)
    planned = dplab.estimate(workload, gpu="h100-80gb", world_size=4, link="nvlink-h100", **chosen)
    assert run.summary()["sent_bytes"] == pytest.approx(planned.summary()["sent_bytes"], rel=0.01)
    assert (run.settings.strategy, run.facts.hardware.backend, len(run.step_numbers)) == (strategy, "nccl", 6)


@pytest.mark.parametrize(("strategy", "shard_size"), [("zero2", None), ("fsdp", None), ("hsdp", 8)])
def test_trainer_takes_a_sharded_plan(strategy, shard_size, tmp_path):
    """Accelerate shards only on GPUs, so this goes as far as the plugin that Trainer would give it."""
    precision = {"param_dtype": "bf16", "reduce_dtype": "bf16"}
    settings = dplab.Settings(strategy=strategy, shard_size=shard_size, activation_checkpointing="full", **precision)
    names = vars(accelerate) | {"TrainingArguments": partial(transformers.TrainingArguments, tmp_path, use_cpu=True)}
    arguments = eval(frameworks.trainer(settings, world_size=32), names)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert arguments.bf16 and arguments.activation_checkpointing
    plugin = accelerate.FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
    plugin.set_mixed_precision("bf16")
    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, strategy != "zero2")
    assert plugin.mixed_precision_policy.reduce_dtype == torch.bfloat16
    mesh = arguments.parallelism_config
    assert (mesh and (mesh.dp_replicate_size, mesh.dp_shard_size)) == (shard_size and (4, 8))
    assert frameworks.trainer_can(settings) and not frameworks.trainer_can(settings.changed(reduce_dtype="fp32"))
