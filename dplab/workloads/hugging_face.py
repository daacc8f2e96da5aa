"""A Hugging Face language model from its config alone, for planning."""

from typing import Any

import torch

from dplab import checks
from dplab.config.workload import Workload
from dplab.units import FULL_DTYPES


def causal_lm(config: str, sequence_length: int, dtype: str | None = None, lora_rank: int | None = None) -> Workload:
    """`config` is a name on the hub, a folder or a config.json. Weights are fp32, or under LoRA bf16."""
    length = checks.whole_number("sequence_length", sequence_length, least=2)
    dtype = checks.one_of("dtype", dtype or ("bf16" if lora_rank else "fp32"), ("bf16", "fp32"))
    weights = getattr(torch, FULL_DTYPES[dtype])
    try:
        import transformers

        peft: Any = lora_rank and __import__("peft")
    except ModuleNotFoundError as error:
        raise ValueError(f"That needs {error.name}; pip install {error.name}.") from None
    try:
        loaded = transformers.AutoConfig.from_pretrained(config, use_cache=False, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        remedy = "Check the name or path. A gated model needs `hf auth login`, or a copy of its config.json."
        raise ValueError(f"No config could be read from {config}: {reason} {remedy}") from None

    def model() -> Any:
        built = transformers.AutoModelForCausalLM.from_config(loaded, dtype=weights, trust_remote_code=False)
        return peft.get_peft_model(built, peft.LoraConfig(r=lora_rank, target_modules="all-linear")) if peft else built

    def data(rank: int, index: int) -> dict[str, torch.Tensor]:
        return dict.fromkeys(("input_ids", "labels"), torch.ones(1, length, dtype=torch.long))

    lora = f", LoRA of rank {lora_rank}" * bool(lora_rank)
    return Workload(
        model,
        data,
        lambda model, batch: model(**batch).loss,
        lambda own: torch.optim.AdamW(own, fused=True),  # Trainer's default
        name=f"{config} (loaded in {dtype}, {length:,} tokens a sample{lora})",
    )
