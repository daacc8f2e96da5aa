"""The functions. Each call gets a fresh Timeline, without what an earlier one has cached."""

import pickle
from functools import partial

import plotly.graph_objects as go
from torch._subclasses import FakeTensorMode

import dplab
from benchmarks import inputs
from benchmarks.harness import bare_step_ms, timed, versus
from benchmarks.surface.cases import BETWEEN, GPU, SEQUENCE_LENGTH, WITHIN
from dplab.view.charts.gantt import static_figure
from dplab.workloads.hugging_face import causal_lm

ROUNDS = 8


def in_a_lab():
    with dplab.Lab(8, "cpu") as lab:
        workload = inputs.hugging_face("ViT")
        yield versus(
            "Step in the lab, ViT, 8 CPU ranks",
            lambda: lab.run(workload, steps=4).medians["step_ms"],
            "bare DDP",
            partial(bare_step_ms, lab, workload, 4),
            4,
        )


def results(case):
    run, after, out = case.load(), case.load("after"), case.folder / "out"
    out.mkdir()
    finished, arrays = static_figure([run]), (run.tables.steps, run.tables.spans)

    def fresh(own=run):
        return dplab.Timeline(own.facts, own.tables)

    pickling = "pickle", timed(lambda: (out / "pickle").write_bytes(pickle.dumps(arrays)))
    unpickling = "pickle", timed(lambda: pickle.loads((out / "pickle").read_bytes()))
    figure = "Plotly's figure", timed(lambda: go.Figure(finished).to_json())
    page = "Plotly's page", timed(go.Figure(finished).write_html, out / "plotly.html")
    step = "one step", lambda: run.medians["step_ms"]
    features = {
        "`save`": (lambda: run.save(out / "run"), pickling),
        "`load`": (lambda: dplab.load(out / "run"), unpickling),
        "`load` of a recording": (case.load, unpickling),
        "`gantt`": (lambda: dplab.gantt(fresh()), figure),
        "A run as a cell's value": (lambda: fresh()._repr_mimebundle_(), figure),
        "`to_html`": (lambda: fresh().to_html(out / "page.html"), page),
        "`to_trace`": (lambda: fresh().to_trace(out / "trace.json"), step),
        "`predict`, another cap": (lambda: dplab.predict(fresh(), bucket_cap_mb=2), step),
        "`predict`, FSDP on 64 ranks": (
            lambda: dplab.predict(fresh(), strategy="fsdp", world_size=64, link=BETWEEN),
            step,
        ),
        "`diagnose`": (lambda: dplab.diagnose(fresh()), step),
        "`Comparison`": (lambda: repr(dplab.Comparison(fresh(), fresh(after))), step),
    }
    for name, (feature, floor) in features.items():
        feature(), floor[1]()  # their imports
        yield versus(f"{name}, {case.name}", timed(feature), *floor, ROUNDS)


def fake_step(workload):
    with FakeTensorMode():
        workload.loss(workload.model(), workload.data(0, 0)).backward()


def plans(case):
    workload = causal_lm(case.config, SEQUENCE_LENGTH)
    cluster = {"gpu": GPU, "world_size": case.gpus, "link": dplab.Link.two_level(within=WITHIN, between=BETWEEN)}
    features = {
        "`estimate`": partial(dplab.estimate, workload, strategy="fsdp", param_dtype="bf16", **cluster),
        "`plan`": partial(dplab.plan, workload, global_batch_size=4 * case.gpus, **cluster),
    }
    for name, feature in features.items():
        feature()
        yield versus(f"{name}, {case.name}", timed(feature), "a step on fake tensors", timed(fake_step, workload), 3)
