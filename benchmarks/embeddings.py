"""split_embeddings in bare scripts built from tuning.code(), on a kernel-shaped link."""

import statistics
import time
from functools import cache, partial
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dplab
from benchmarks.harness import Row, can_shape, interleaved, on_shaped_link
from dplab.units import format_ms

CAPS = (0.5, 2, 8, 32)
PRETRAINED = "distilbert/distilgpt2"


def zipf(vocabulary, exponent=1.0):
    chances = torch.arange(1, vocabulary + 1) ** -exponent

    def data(rank, index):
        generator = torch.Generator().manual_seed(1000 * index + rank)
        return torch.multinomial(chances, 512, replacement=True, generator=generator).view(4, 128)

    return data


def real_text():
    from transformers import AutoTokenizer

    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(PRETRAINED, local_files_only=True)("".join(topics.values())[:200_000])[
            "input_ids"
        ]
    )
    windows = tokens.unfold(0, 128, 128)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return lambda rank, index: windows[(4 * index + 2 * rank) % 300 :][:2]


@cache
def workload(name):
    import transformers as hf

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
    gpt2 = partial(hf.GPT2LMHeadModel, hf.GPT2Config(vocab_size=16_000, num_hidden_layers=8, **sizes))
    qwen = hf.Qwen2Config(
        vocab_size=32_000,
        num_hidden_layers=4,
        intermediate_size=768,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **sizes,
    )
    model, data = {
        "GPT-2": lambda: (gpt2, zipf(16_000)),
        "Qwen2": lambda: (partial(hf.Qwen2ForCausalLM, qwen), zipf(32_000)),
        "pretrained DistilGPT2 on text": lambda: (
            lambda: hf.GPT2LMHeadModel.from_pretrained(PRETRAINED, local_files_only=True).train(),
            real_text(),
        ),
        "GPT-2 with 1,000 evenly used tokens": lambda: (
            partial(hf.GPT2LMHeadModel, hf.GPT2Config(vocab_size=1000, num_hidden_layers=8, **sizes)),
            zipf(1000, 0.0),
        ),
    }[name]()
    optimizer = partial(torch.optim.AdamW, lr=5e-5, fused=True)
    return dplab.Workload(model, data, lambda model, tokens: model(tokens, labels=tokens).loss, optimizer)


def wrap_of(code):
    exec(code, names := {})
    return names["wrap"]


def side_by_side(rank, device, job, scripts, rounds):
    """All scripts train at once, a step of each in turn. Returns their times, and how far their weights end apart."""
    alone = [dist.new_group([each]) for each in range(2)][rank]
    models, arms = {}, {}
    for name, script in scripts.items():
        torch.manual_seed(0)
        models[name] = module = job.model()
        if isinstance(script, str):
            model = wrap_of(script)(module)
        else:
            model = DistributedDataParallel(module, **script, process_group=alone if name == "alone" else None)

        def step(model=model, optimizer=job.optimizer(module.parameters()), indices=iter(range(10**6))):  # noqa: B008
            torch.manual_seed(2 * (index := next(indices)) + rank)
            batch = job.data(rank, index)
            dist.barrier()
            start = time.perf_counter()
            job.loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()  # also alone, a step lasts as long as the slower rank's
            return (time.perf_counter() - start) * 1e3

        arms[name] = step
    interleaved(arms, 2)
    times = interleaved(arms, rounds)
    first, last = (list(models.values())[own].state_dict() for own in (0, -1))
    return times, max((first[name] - last[name]).abs().max().item() for name in first)


def measure(name, rounds):
    job, views = workload(name), {"gradient_as_bucket_view": True}
    with dplab.Lab(2, "cpu") as lab:
        tuning = lab.tune(job, rounds=4, autocast=None, powersgd_rank=None)
        print(tuning)
        swept = {cap: {"bucket_cap_mb": cap} | views for cap in CAPS}
        times, _ = lab.call(partial(side_by_side, job=job, scripts=swept, rounds=rounds // 5))[0]
        cap = min(times, key=lambda cap: statistics.median(times[cap]))
        scripts = {"default": {}, "uniform": swept[cap], "alone": views, "tuned": tuning.code()}
        times, apart = lab.call(partial(side_by_side, job=job, scripts=scripts, rounds=rounds), timeout_s=3600)[0]
    return times, apart, cap, tuning.settings


def half_of_backward_gbps(name):
    with dplab.Lab(2, "cpu") as lab:
        return round(2 * lab.run(workload(name), steps=3, bucket_cap_mb=2**20).balanced_link().gbps, 1)


def lost_row(what, times, other, label, target):
    """Lost time is a difference, which may be negative in a round, so the interval is a bootstrap over rounds."""
    table = np.array([times[name] for name in ("tuned", other)]) - times["alone"]
    draws = np.median(table[:, np.random.default_rng(0).integers(table.shape[1], size=(2000, table.shape[1]))], axis=2)
    (ours, theirs), (low, high) = np.median(table, axis=1), np.percentile(draws[0] / draws[1], (2.5, 97.5))
    return Row(
        what, format_ms(ours), f"{label}: {format_ms(theirs)}", f"{ours / theirs:.2f} ({low:.2f} to {high:.2f})", target
    )


def rows(name, rounds=40):
    times, apart, cap, settings = on_shaped_link(gbps := half_of_backward_gbps(name), measure, name, rounds)
    chosen = "split" if settings.get("split_embeddings") else "not split"
    yield lost_row(f"Time lost, {name}, {gbps} Gb/s, {chosen}", times, "uniform", f"cap {cap} MiB", "0.5")
    yield lost_row(
        f"Likewise; a step alone takes {format_ms(statistics.median(times['alone']))}",
        times,
        "default",
        "default",
        "0.33",
    )
    yield Row(f"Its weights after {rounds + 2} steps, from the default's", f"{apart:.0e}", target="1e-05")


def run():
    from transformers import AutoModel, AutoTokenizer

    if can_shape():
        for part in (AutoModel, AutoTokenizer):  # the shaped link's namespace has no network
            part.from_pretrained(PRETRAINED)
        yield from rows("GPT-2")
        yield from rows("Qwen2")
        yield from rows("pretrained DistilGPT2 on text", 20)
        yield from rows("GPT-2 with 1,000 evenly used tokens")
