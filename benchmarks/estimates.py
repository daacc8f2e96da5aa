"""`estimate` against Hugging Face's models under bare DDP on one real GPU."""

import gc
import statistics
import time
from functools import partial
from typing import NamedTuple

import peft
import torch
import transformers as hf

import dplab
from benchmarks.harness import Row
from dplab.costs.gpus import gpu_called, needed_bytes
from dplab.units import format_bytes, format_ms

WARMUP, STEPS = 3, 5


class Job(NamedTuple):
    name: str
    config: hf.PretrainedConfig
    batch: tuple[int, int]  # samples, and their tokens or their pixels a side
    kind: type = hf.AutoModelForCausalLM
    weights: torch.dtype = torch.float32
    autocast: str | None = "bf16"
    lora: bool = False
    checkpointing: bool = False

    def model(self):
        model = self.kind.from_config(self.config, dtype=self.weights)
        if self.lora:
            return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).to(self.weights)
        return model

    def workload(self):
        samples, size = self.batch
        if self.kind is hf.AutoModelForImageClassification:
            batch = torch.randn(samples, 3, size, size), torch.zeros(samples, dtype=torch.long)
        else:
            batch = (torch.randint(5, 1000, self.batch),) * 2
        optimizer = partial(torch.optim.AdamW, lr=1e-5, fused=True)
        return dplab.Workload(self.model, lambda *_: batch, lambda m, b: m(b[0], labels=b[1]).loss, optimizer)


def shaped(config, layers, width, heads, ffn, vocabulary, **more):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": ffn, "vocab_size": vocabulary}
    return config(num_hidden_layers=layers, **sizes, use_cache=False, **more)


TIED, BF16 = {"tie_word_embeddings": True}, {"weights": torch.bfloat16, "autocast": None}
IMAGES, MASKED = hf.AutoModelForImageClassification, hf.AutoModelForMaskedLM
LLAMA_1B = shaped(hf.LlamaConfig, 16, 2048, 32, 8192, 128256, num_key_value_heads=8, **TIED)
LLAMA_8B = shaped(hf.LlamaConfig, 32, 4096, 32, 14336, 128256, num_key_value_heads=8)
JOBS = (
    Job("GPT-2, fp32", hf.GPT2Config(use_cache=False), (8, 1024), autocast=None),
    Job("GPT-2", hf.GPT2Config(use_cache=False), (16, 1024)),
    Job("GPT-2 large", hf.GPT2Config(n_layer=36, n_embd=1280, n_head=20, use_cache=False), (8, 1024)),
    Job("Qwen2.5 0.5B", shaped(hf.Qwen2Config, 24, 896, 14, 4864, 151936, num_key_value_heads=2, **TIED), (4, 2048)),
    Job("Llama 1B", LLAMA_1B, (2, 4096)),
    Job("Llama 1B, bf16, checkpointing", LLAMA_1B, (8, 2048), **BF16, checkpointing=True),
    Job("Llama 8B, bf16, LoRA", LLAMA_8B, (1, 4096), **BF16, lora=True),
    Job("Llama 8B, bf16, LoRA, checkpointing", LLAMA_8B, (1, 8192), **BF16, lora=True, checkpointing=True),
    Job("BERT large", shaped(hf.BertConfig, 24, 1024, 16, 4096, 30522), (32, 512), MASKED),
    Job("T5 small", hf.T5Config(decoder_start_token_id=0, use_cache=False), (32, 512), hf.AutoModelForSeq2SeqLM),
    Job("ViT base", hf.ViTConfig(), (128, 224), IMAGES),
    Job("ResNet-50", hf.ResNetConfig(), (128, 224), IMAGES),
)


def trainer(job, device):
    """A function that takes one step. The batch stays on the device, since an estimate leaves out the data's time."""
    workload = job.workload()
    batch = [part.to(device) for part in workload.data(0, 0)]
    with device:
        module = workload.model()
    if job.checkpointing:
        module.activation_checkpointing_enable({"use_reentrant": False})
    model = torch.nn.parallel.DistributedDataParallel(module)
    optimizer = workload.optimizer([own for own in model.parameters() if own.requires_grad])

    def step():
        with torch.autocast(device.type, torch.bfloat16, bool(job.autocast)):
            loss = workload.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def free(allowed_share=1.0):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed_share)


def measured(job, rank, device):
    """The step's ms, and the peak of the tensors' bytes."""
    free()
    step = trainer(job, device)
    for _ in range(WARMUP):
        step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / STEPS, torch.cuda.max_memory_allocated()


def runs_in(nbytes, job, rank, device):
    """Whether it trains on a GPU of that size, of which CUDA and NCCL take their part."""
    free()
    unused, total = torch.cuda.mem_get_info()
    free(min((nbytes - (total - unused - torch.cuda.memory_reserved())) / total, 1.0))
    try:
        step = trainer(job, device)
        for _ in range(WARMUP):
            step()
    except torch.OutOfMemoryError:
        return False
    return True


def estimated(job, gpu):
    checkpointing = "full" if job.checkpointing else None
    run = dplab.estimate(job.workload(), gpu=gpu, autocast=job.autocast, activation_checkpointing=checkpointing)
    return run.summary()[["step_ms", "peak_bytes"]]


def overall(what, errors, target):
    spread = f"{len(errors)} jobs, from {min(errors):+.1%} to {max(errors):+.1%}"
    return Row(what, f"mean {statistics.mean(map(abs, errors)):.1%}", spread, "", target)


def run(jobs=JOBS):
    if not (gpu := torch.cuda.is_available() and gpu_called(torch.cuda.get_device_name())):
        return
    times, peaks, ran = [], [], 0
    with dplab.Lab(1) as lab:
        for job in jobs:
            (ms, peak), [(true_ms, true_peak)] = estimated(job, gpu), lab.call(partial(measured, job))
            times.append(ms / true_ms - 1)
            peaks.append(peak / true_peak - 1)
            ran += (fits := lab.call(partial(runs_in, needed_bytes(peak), job))[0])
            yield Row(
                f"Estimate: {job.name}, {job.batch[0]} × {job.batch[1]:,}",
                f"{format_ms(ms)}, {format_bytes(peak)}",
                f"bare DDP: {format_ms(true_ms)}, {format_bytes(true_peak)}",
                f"{times[-1]:+.1%}, {peaks[-1]:+.1%}" + "; out of memory where it should just fit" * (not fits),
            )
    yield overall("Step from shapes", times, "5%")
    yield overall("Peak memory", peaks, "3%, never 5% low")
    yield Row("Trains in the least memory that it is said to fit", f"{ran} of {len(jobs)}", "", "", "all")
