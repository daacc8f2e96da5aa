"""A profile that skips repeated blocks, against one that runs them all."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from torch import nn

import dplab
from dplab.costs.gpus import as_gpu
from dplab.simulation.shapes.profiler import ShapeProfiler

SHAPE = {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
TOKENS = dict.fromkeys(("input_ids", "labels"), torch.ones(1, 32, dtype=torch.long))
SETTINGS = [
    {"batch_size": 4},
    {"autocast": "bf16"},
    {"autocast": "bf16", "activation_checkpointing": "full"},
    {"strategy": "fsdp", "param_dtype": "bf16", "batch_size": 2},
    {"strategy": "fsdp", "param_dtype": "bf16", "activation_checkpointing": "selective"},
    {"activation_checkpointing": "full", "batch_size": 3},
]


def language_model(factory):
    return dplab.Workload(factory, lambda rank, step: TOKENS, lambda model, batch: model(**batch).loss)


def llama(**changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, **{"use_cache": False} | changes))


def with_lora(**changes):
    return peft.get_peft_model(llama().bfloat16(), peft.LoraConfig(r=4, target_modules="all-linear", **changes))


def block(width=16):
    return nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16))


class Joined(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.blocks, self.join = nn.ModuleList(block() for _ in range(8)), join

    def forward(self, inputs):
        return self.join(self.blocks, inputs)


def residual(blocks, inputs):
    for own in blocks:
        inputs = inputs + own(inputs)
    return inputs


def all_outputs(blocks, inputs):
    return torch.cat([inputs := own(inputs) for own in blocks])


class Storing(nn.Linear):
    def forward(self, inputs, store):
        store.entries.append(None)
        return super().forward(inputs)


class ReadsTheStore(nn.Module):
    """As models do whose later layers share an earlier one's keys and values."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Storing(16, 16) for _ in range(8))

    def forward(self, inputs):
        store = SimpleNamespace(entries=[])  # FSDP would copy a bare list as it casts the inputs
        for own in self.blocks:
            inputs = own(inputs, store)
        return store.entries[7] or inputs


def plain(factory):
    return dplab.Workload(factory, lambda rank, step: torch.ones(2, 16), lambda model, batch: model(batch).sum())


# Each with whether any of its blocks are skipped.
MODELS = {
    "Llama": (language_model(llama), True),
    "with a cache": (language_model(partial(llama, use_cache=True)), True),
    "GPT-2": (language_model(lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=8, n_embd=64, n_head=2))), True),
    "LoRA": (language_model(with_lora), True),
    "LoRA without the first layers": (
        language_model(partial(with_lora, exclude_modules=r".*\.[01]\..*")),
        False,
    ),
    "BERT": (language_model(lambda: hf.BertForMaskedLM(hf.BertConfig(**SHAPE))), True),
    "ResNet": ("resnet50", True),
    "one wider block": (plain(lambda: nn.Sequential(*(block(16 + 16 * (own == 7)) for own in range(15)))), True),
    "sums between blocks": (plain(partial(Joined, residual)), False),
    "a store that they all fill": (plain(ReadsTheStore), False),
    "side by side": (plain(partial(Joined, lambda blocks, inputs: sum([own(inputs) for own in blocks]))), False),
    "every output is used": (plain(partial(Joined, all_outputs)), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_profile_of_all_blocks(name):
    workload, skips = MODELS[name]
    quick, whole = (ShapeProfiler(workload, as_gpu("h100-80gb"), "cuda") for _ in range(2))
    quick.profile(dplab.Settings())
    for changes in SETTINGS:
        whole._repeats[None] = None
        ours, theirs = (own.profile(dplab.Settings(**changes)) for own in (quick, whole))
        for own, other in ((ours.forward, theirs.forward), (ours.backward, theirs.backward)):
            for field in ("blocks", "gradients", "ms", "kept", "peaks", "gradient_bytes"):
                np.testing.assert_allclose(
                    getattr(own, field), getattr(other, field), 1e-7, 1e-9, err_msg=f"{changes}, {field}"
                )
        assert (ours.flops, ours.recomputed_flops) == pytest.approx((theirs.flops, theirs.recomputed_flops))
    assert skips == bool(quick._repeats[None])
