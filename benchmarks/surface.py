"""Every feature through every interface, beside its floor, on inputs that nothing was tuned on."""

import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import plotly.graph_objects as go
from support import hosts

import dplab
from benchmarks import inputs
from benchmarks.harness import Row, bare_step_ms, timed, versus
from dplab.view.charts.gantt import static_figure


def python(*arguments):
    return timed(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def outputs(name, run, folder):
    path, figure = folder / "run", dplab.gantt(run)
    finished = static_figure([run])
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
        "go.Figure of the finished chart",
        timed(go.Figure, finished),
        8,
    )
    yield versus(
        f"A run as a cell's value, {name}",
        timed(lambda: fresh()._repr_mimebundle_()),
        "go.Figure and to_json",
        timed(lambda: go.Figure(finished).to_json()),
        8,
    )
    yield versus(
        f"`to_html`, {name}",
        timed(lambda: fresh().to_html(folder / "h")),
        "write_html of the finished chart",
        timed(figure.write_html, folder / "h"),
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
        with dplab.Lab() as lab:
            bert = inputs.hugging_face("BERT")
            yield Row("`lab.tune`, BERT, calibration included", f"{timed(lab.tune, bert)() / 1e3:.0f} s")
            yield from outputs("BERT, 10 steps", lab.run(bert), Path(folder))
            long = lab.run(inputs.tiny_tensors(), steps=100, bucket_cap_mb=0.01)
            yield from outputs("2,000 tensors, 100 steps", long, Path(folder))
        with dplab.Lab(8, "cpu") as lab:
            workload = inputs.hugging_face("ViT")
            yield versus(
                "Step in the lab, ViT, 8 CPU ranks",
                lambda: lab.run(workload, steps=4).medians["step_ms"],
                "bare DDP",
                partial(bare_step_ms, lab, workload, 4),
                4,
            )
