"""Every feature through every interface, beside its floor, on inputs that nothing was tuned on."""

import json
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import torch
from support import hosts, models
from torch import nn

import dplab
from benchmarks.harness import Row, bare_step_ms, compared, interleaved, timed


def hugging_face(kind):
    import transformers as hf

    small = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3, "intermediate_size": 768}
    tokens = torch.randint(4000, (4, 64))
    model, config, batch = {
        "GPT-2": (
            hf.GPT2LMHeadModel,
            hf.GPT2Config(
                vocab_size=4000, n_positions=64, n_embd=192, n_layer=4, n_head=3, bos_token_id=0, eos_token_id=0
            ),
            (tokens, tokens),
        ),
        "BERT": (hf.BertForMaskedLM, hf.BertConfig(vocab_size=4000, **small), (tokens, tokens)),
        "ViT": (
            hf.ViTForImageClassification,
            hf.ViTConfig(image_size=96, **small),
            (torch.randn(8, 3, 96, 96), torch.zeros(8).long()),
        ),
    }[kind]
    return dplab.Workload(partial(model, config), lambda rank, index: batch, lambda m, b: m(b[0], labels=b[1]).loss)


def untuned():
    sgd = partial(torch.optim.SGD, lr=0.01)
    return {
        **{f"Hugging Face {kind}": hugging_face(kind) for kind in ("GPT-2", "BERT", "ViT")},
        "2,000 tiny tensors": models.small(
            model=lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000))), optimizer=sgd
        ),
        "a step of a few ms": models.wide(6, 256, optimizer=sgd),
    }


def python(*arguments):
    return timed(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def versus(what, ours, name, theirs, rounds, target=""):
    times = interleaved({"ours": ours, "theirs": theirs}, rounds)
    return compared(what, times["ours"], name, times["theirs"], target)


def outputs(name, run, folder):
    path, figure = folder / "run", dplab.gantt(run)
    bars = np.arange(sum(len(trace.x) for trace in figure.data))
    plain = go.Figure(go.Bar(x=bars, y=bars))
    arrays = (run.tables.steps, run.tables.spans)

    def fresh():  # without what an earlier call has cached
        return dplab.Timeline(run.facts, run.tables)

    run.save(path)
    yield versus(
        f"`save`, {name}",
        timed(run.save, path),
        "pickle, without fsync",
        timed(lambda: (folder / "p").write_bytes(pickle.dumps(arrays))),
        8,
    )
    yield versus(
        f"`load`, {name}",
        timed(dplab.load, path),
        "pickle",
        timed(lambda: pickle.loads((folder / "p").read_bytes())),
        8,
    )
    yield versus(
        f"`gantt`, {name}",
        timed(lambda: dplab.gantt(fresh())),
        "a bare Figure",
        timed(lambda: go.Figure(go.Bar(x=bars, y=bars))),
        8,
    )
    yield versus(
        f"`to_html`, {name}",
        timed(lambda: fresh().to_html(folder / "h")),
        "a bare Figure's",
        timed(plain.write_html, folder / "h"),
        5,
    )
    yield versus(
        f"`predict`, {name}",
        timed(lambda: dplab.predict(fresh(), bucket_cap_mb=2)),
        "one step",
        lambda: run.medians["step_ms"],
        8,
    )
    yield versus(
        f"`dplab report`, {name}",
        python("-m", "dplab", "report", path),
        "`import numpy`",
        python("-c", "import numpy"),
        4,
    )


def run():
    yield versus("`import dplab`", python("-c", "import dplab"), "bare Python", python("-c", "pass"), 8)
    if hosts.has_namespaces():
        first_chart = python("-c", "import dplab; dplab.Lab(2).run('gpt', steps=1)._repr_mimebundle_()")
        script = timed(hosts.torchrun, "-m", "benchmarks.profiled_job", "gpt", 25)
        yield versus("Cold start to first chart", first_chart, "torchrun, 3 bare steps", script, 4, "1.25")
        yield versus(
            "`dplab run gpt --steps 1`",
            python("-m", "dplab", "run", "gpt", "--steps=1"),
            "torchrun, 3 bare steps",
            script,
            4,
        )

    with tempfile.TemporaryDirectory() as folder:
        if hosts.has_namespaces():
            job, result = Path(__file__).with_name("traceml_job.py"), Path(folder, "times")
            hosts.privately(
                Path(sys.executable).with_name("traceml"),
                "run",
                job,
                "--nproc-per-node=2",
                "--args",
                result,
                cwd=folder,
            )
            traced, untraced = json.loads(result.read_text())
            yield compared("Step under traceml-ai, mlp, cap 25 MiB, CPU", traced, "its untraced steps", untraced)
        with dplab.Lab() as lab:
            inputs = untuned()
            for name, workload in inputs.items():

                def ours(workload=workload):
                    return lab.run(workload, steps=7).medians["step_ms"]

                yield versus(f"Step in the lab, {name}", ours, "bare DDP", partial(bare_step_ms, lab, workload, 7), 6)
            bert = inputs["Hugging Face BERT"]
            step = partial(bare_step_ms, lab, bert, 3)
            yield versus(
                "Warm rerun, BERT", timed(lab.run, bert, steps=1, bucket_cap_mb=2), "a bare step", step, 4, "5"
            )
            lab.run(bert, steps=1, strategy="zero3")
            yield versus(
                "Switch to `zero3` and one step, BERT",
                timed(lab.run, bert, steps=1, strategy="zero3"),
                "a bare step",
                step,
                4,
            )
            yield Row("`lab.tune`, BERT, calibration included", f"{timed(lab.tune, bert)() / 1e3:.0f} s")
            yield from outputs("BERT, 10 steps", lab.run(bert), Path(folder))
            yield from outputs(
                "2,000 tensors, 100 steps",
                lab.run(inputs["2,000 tiny tensors"], steps=100, bucket_cap_mb=0.01),
                Path(folder),
            )
        with dplab.Lab(8, "cpu") as lab:
            workload = inputs["Hugging Face ViT"]
            yield versus(
                "Step in the lab, ViT, 8 CPU ranks",
                lambda: lab.run(workload, steps=4).medians["step_ms"],
                "bare DDP",
                partial(bare_step_ms, lab, workload, 4),
                4,
            )
