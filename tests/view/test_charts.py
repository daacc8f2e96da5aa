import contextlib
import json
import re
import subprocess
import sys
import time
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


def test_a_rank_that_sits_a_hop_out_transfers_nothing(lab3):
    run = lab3.run(models.wide(), strategy="bucketed", bucket_cap_mb=99, all_reduce="tree", link="ethernet-1g", steps=1)
    transfers = trace(dplab.gantt(run), "transfer")
    assert sum(ms > 0 for ms in transfers.x) == 4 + 2 + 2
    assert sum(transfers.x) == pytest.approx(run.steps["transfer_ms"].sum(), rel=1e-4)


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


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_committed_notebooks_hold_no_output_or_widget_state(path):
    notebook = nbformat.read(path, 4)
    assert "widgets" not in notebook.metadata
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_backward_is_divided_where_each_layers_gradients_arrive(lab):
    """Each layer's backward is made to take a known time."""

    class Slow(nn.Linear):
        def forward(self, inputs):
            (outputs := super().forward(inputs)).register_hook(lambda _: time.sleep(self.seconds))
            return outputs

    def model():
        layers = [Slow(384, 384) for _ in range(4)]
        for number, layer in enumerate(layers):
            layer.seconds = 0.03 * (number + 1)
        return nn.Sequential(*layers)

    run = lab.run(models.wide(model=model), steps=3, bucket_cap_mb=1)
    for own in (run, dplab.predict(run, bucket_cap_mb=25)):
        layers = trace(dplab.gantt(own), "layers")
        assert layers.text[:4] == ("loss to L3", "L2", "L1", "L0")
        assert layers.x[:4] == pytest.approx([120, 90, 60, 30], abs=15)
    hovers = trace(dplab.gantt(run), "layers").hovertext[:4]
    assert [hover[-8:] for hover in hovers] == ["bucket 0", "bucket 0", "bucket 1", "bucket 1"]


def test_a_dense_run_keeps_its_phases_in_view(lab):
    figure = dplab.gantt(lab.run(models.wide(48, 128), steps=1, strategy="zero3", link=dplab.Link(gbps=0.2)))
    assert max(trace(figure, "exposed").width) < 0.3
    assert trace(figure, "forward").text == ("forward", "forward")
    assert 4 <= len(trace(figure, "layers").x) <= 30
    assert not set(trace(figure, "transfer").y) & set(trace(figure, "other transfer").y)


def test_every_word_of_the_legend_is_explained_and_no_line_is_too_long(gpt_run):
    run = dplab.predict(gpt_run, accumulate=2, no_sync=False, gradient_dtype="bf16", bucket_cap_mb_list=[1, 2, 3, 4])
    figure = dplab.gantt(run)
    explained = [note.text for note in figure.layout.annotations if note.hovertext]
    assert len(explained) == sum(bool(own.x) for own in figure.data if own.name != "layers") >= 6
    lines = [re.sub("<.*?>", "", line) for note in figure.layout.annotations for line in note.text.split("<br>")]
    assert max(map(len, lines)) <= 118


def test_two_runs_are_told_apart(gpt_run, tmp_path):
    def titles(*runs):
        return [re.search("<b>(.*?)</b>", note.text)[1] for note in dplab.gantt(*runs).layout.annotations[:2]]

    assert titles(gpt_run, gpt_run) == [f"run {number} · {gpt_run.label}" for number in (1, 2)]
    with contextlib.chdir(tmp_path):
        for name in ("before", "after"):
            gpt_run.save(name)
        runs = dplab.load("before"), dplab.load("after")
    assert [title.split()[0] for title in titles(*runs)] == ["before", "after"]
    assert list(dplab.Comparison(*runs).table.index) == ["before · ddp, cap 2 MiB", "after · ddp, cap 2 MiB"]


def test_a_prediction_has_its_own_notes(lab):
    run = lab.run(models.wide(), steps=2, link="nvlink-h100")
    assert any("could not keep up" in note for note in run.notes)
    assert not any("could not keep up" in note for note in dplab.predict(run, link="ethernet-1g").notes)


def test_one_tensor_is_called_the_tail_at_any_cap():
    one = one_rank([2**22, 2**10, 2**10, 2**25, 2**20])  # p3 is the largest, and p0 comes last
    for cap in (1, 20, 100):
        run = dplab.predict(one, world_size=8, link="ethernet-1g", bucket_cap_mb=cap)
        named = re.findall(r"(p\d) is (?:the tail|\d+% of it)", f"{run.notes} {dplab.diagnose(run)}")
        assert set(named) == ({"p0"} if cap < 100 else set())


def test_hsdps_all_reduce_between_nodes_is_drawn_as_a_transfer_of_gradients():
    cluster = dplab.Link.two_level(within="nvlink-h100", between="ethernet-25g")
    run = dplab.estimate("gpt-tiny", gpu="h100-80gb", world_size=16, link=cluster, strategy="hsdp")
    hovers = {trace.name: " ".join(trace.hovertext) for trace in dplab.gantt(run).data if trace.type == "bar"}
    assert "all_reduce" in hovers["transfer"] and "all_reduce" not in hovers["other transfer"]
