"""Plans, and the code that they give."""

import json
from functools import partial

import pytest
import torch
from support import bare, models
from transformers import LlamaConfig
from typer.testing import CliRunner

import dplab
from dplab.cli import app
from dplab.search.code import wrapping_code
from dplab.training.blocks import structure_of
from dplab.view.plan import PlanView

CLUSTER = dplab.Link.two_level(within="nvlink-h100", between="ethernet-25g")


@pytest.fixture(scope="module")
def plan():
    return dplab.plan(
        "gpt2-medium",
        gpu=dplab.Gpu(memory_gb=9, tflops=300, bandwidth_gbs=1500),
        world_size=16,
        link=CLUSTER,
        global_batch_size=128,
    )


def test_it_ranks_what_fits_and_says_why_the_rest_does_not(plan):
    table = plan.table
    fitting, others = table[table["fits"]], table[~table["fits"]]
    assert fitting["step_ms"].is_monotonic_increasing and list(table["fits"]) == sorted(table["fits"], reverse=True)
    assert (table["batch_size"] * table["accumulate"] == 8).all() and table.index.is_unique
    assert len(others) and others["why_not"].str.match(r"needs .* GiB in .*; most is \w+").all()
    assert set(table["strategy"]) == {"ddp", "zero1", "zero2", "fsdp", "hsdp"}
    assert list(table["changes_numerics"]) == list(table[["autocast", "param_dtype"]].notna().any(axis=1))
    best = plan.best.summary()
    assert [best["step_ms"], best["peak_bytes"]] == pytest.approx(
        list(table.iloc[0][["step_ms", "peak_bytes"]]), rel=1e-3
    )
    by_strategy = fitting.groupby("strategy")["step_ms"].min()
    assert by_strategy["hsdp"] < by_strategy["fsdp"]  # which gathers across the slow network


def test_its_sliders_plan_again(plan):
    view = PlanView(plan)
    view.link.label, view.gpus.value = "400 Gb InfiniBand", 32
    assert view.plan.best.summary()["step_ms"] < plan.best.summary()["step_ms"] / 1.9
    assert "32 × a GPU" in view.chart.outputs[0]["data"]["text/plain"]
    view.gpus.value = 256
    assert "cannot be shared out among 256" in view.text.value and not view.chart.outputs


def test_fixed_settings_and_a_model_that_fits_nowhere():
    small = dplab.Gpu(memory_gb=2, tflops=100, bandwidth_gbs=900)
    plan = dplab.plan(
        "mlp",
        gpu=small,
        world_size=2,
        link="pcie",
        global_batch_size=4,
        param_dtype="bf16",
        activation_checkpointing=None,
    )
    assert set(plan.table["strategy"]) == {"zero2", "fsdp"} and plan.table["activation_checkpointing"].isna().all()
    with pytest.raises(ValueError, match="Nothing fits"):
        plan.code()
    with pytest.raises(TypeError, match="Did you mean 'param_dtype'"):
        dplab.plan("mlp", gpu=small, world_size=1, global_batch_size=4, param_type="bf16")


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_as_bucket_view": True, "gradient_dtype": "bf16", "activation_checkpointing": "full"},
        {"powersgd_rank": 1, "bucket_cap_mb": 0, "forward_sync_buffers": False},
        {"strategy": "hsdp", "shard_size": 2, "param_dtype": "bf16", "activation_checkpointing": "selective"},
    ],
    ids=str,
)
def test_its_code_trains_to_the_labs_weights(lab, settings):
    workload = models.tied()
    code = wrapping_code(dplab.Settings(**settings), structure_of(workload.model(), None))
    lab.run(workload, steps=2, warmup=2, **settings)
    torch.testing.assert_close(lab.state_dict(), lab.call(partial(bare.trained_by, code, workload))[0][0])
    assert "dplab" not in code


def test_the_command_takes_a_config_without_weights(tmp_path):
    LlamaConfig(num_hidden_layers=2, hidden_size=256, intermediate_size=512, num_attention_heads=4).save_pretrained(
        tmp_path
    )
    sizes = [
        "--gpu",
        "a100-40gb",
        "--world-size",
        "16",
        "--global-batch-size",
        "16",
        "--link",
        "nvlink-a100+ethernet-100g",
    ]
    ended = CliRunner().invoke(app, ["plan", str(tmp_path), *sizes, "--lora-rank", "4", "--strategy", "fsdp", "--json"])
    answer = json.loads(ended.stdout)
    assert (answer["settings"]["strategy"], answer["source"], len(answer["candidates"])) == ("fsdp", "predicted", 9)
    text = CliRunner().invoke(app, ["plan", str(tmp_path), *sizes, "--lora-rank", "4", "--strategy", "ddp"]).stdout
    assert "loaded in bf16, 4,096 tokens a sample, LoRA of rank 4" in text and "TrainingArguments(" in text
    ended = CliRunner().invoke(app, ["plan", str(tmp_path / "missing" / "config.json"), *sizes])
    assert ended.exit_code == 2 and "No config could be read" in ended.stderr
