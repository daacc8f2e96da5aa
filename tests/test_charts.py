import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from support import models
from support.timelines import one_rank
from torch import nn

import dplab

NASTY = "<img src=x onerror=alert(1)>$x$%{y}</script>"


def trace(figure, name):
    return next(own for own in figure.data if own.name == name)


def test_bars_are_the_spans(gpt_run):
    figure = dplab.gantt(gpt_run, step=2)
    spans = gpt_run.spans.query("step == 2")
    backward = spans.query("kind == 'backward'")
    assert list(trace(figure, "backward").x) == pytest.approx(list(backward["end_ms"] - backward["start_ms"]), rel=1e-5)
    own = gpt_run.steps.query("step == 2")
    assert sum(trace(figure, "transfer").x) == pytest.approx(own["transfer_ms"].sum(), rel=1e-4)
    assert sum(trace(figure, "exposed").x) == pytest.approx(own["exposed_ms"].sum(), abs=1)
    hover = trace(figure, "transfer").hovertext[-1]
    assert all(word in hover for word in ("bucket 7", "MiB", "GB/s", "embed.weight (tied to head.weight)"))
    assert "emulated" in figure.layout.annotations[0].text


def test_several_runs_share_one_axis_and_each_says_its_source(gpt_run):
    figure = dplab.gantt(gpt_run, dplab.predict(gpt_run, bucket_cap_mb=25))
    assert ["predicted" in note.text for note in figure.layout.annotations[:2]] == [False, True]
    assert {own.xaxis for own in figure.data} == {None}
    with pytest.raises(TypeError, match="list"):
        dplab.gantt([gpt_run])


def test_a_thousand_buckets_on_a_thousand_ranks_stay_few_bars():
    run = dplab.predict(one_rank([2**20] * 1000), world_size=1024, bucket_cap_mb=0, link="infiniband-400g")
    figure = dplab.gantt(run)
    assert len(run.buckets) == 1000
    assert sum(len(own.x) for own in figure.data) < 1500
    assert sum("all ranks" in tick for tick in figure.layout.yaxis.ticktext) == 1


def test_users_text_stays_text(lab, tmp_path):
    def model():
        net = nn.Sequential()
        net.add_module(NASTY, nn.Linear(16, 16))
        return net

    run = lab.run(models.small(model=model, name=NASTY), steps=1, link=dplab.Link(gbps=1, name=NASTY))
    for figure in (dplab.gantt(run), dplab.scaling(run, [run.settings.link])):
        text = json.dumps(json.loads(figure.to_json()))
        assert "&lt;img" in text
        assert not any(part in text for part in ("<img", "$x$", "%{y}<"))
    run.to_html(tmp_path / "run.html")
    assert "<img src=x" not in (tmp_path / "run.html").read_text()


def test_a_timeline_and_a_link_show_themselves(gpt_run):
    for thing in (gpt_run, dplab.Link.preset("nvlink-a100"), dplab.Link(gbps=1)):
        bundle = thing._repr_mimebundle_()
        assert bundle["application/vnd.plotly.v1+json"]["data"]
        assert len(json.dumps(bundle)) < 60_000


def test_a_training_node_needs_no_plotly_and_the_kernel_no_torch():
    code = """
import sys
sys.modules.update(dict.fromkeys(["plotly", "ipywidgets", "IPython", "torch", "pandas"]))
import dplab
with dplab.Lab(1, "cpu") as lab:
    print(dplab.predict(lab.run("mlp", steps=1), world_size=8, link="pcie"))
"""
    assert "predicted: 8 ranks" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_committed_notebooks_hold_no_output_or_widget_state(path):
    notebook = nbformat.read(path, 4)
    assert "widgets" not in notebook.metadata
    assert not any(cell.get("outputs") for cell in notebook.cells)
