"""From the slider to the painted chart, in JupyterLab in Chromium."""

import contextlib
import itertools
import logging
import tempfile
import time
from functools import partial

from hta.trace_analysis import TraceAnalysis
from support.browser import Board, Notebook, chromium, jupyterlab, slow_connection, write_notebook
from support.hosts import torchrun

import dplab
from benchmarks.harness import bare_step_ms, compared, interleaved, timed

ROUNDS = 10
EXPONENTS = (0.3, 0.9, 0.1, 0.6)
# Moves a slider as its handle would, then resolves after the first frame that shows `words` under another heading.
MOVE = """([slider, chart, exponent, words]) => new Promise(resolve => {
  const plot = document.querySelectorAll('.js-plotly-plot')[chart];
  const heading = () => plot.querySelector('.annotation-text').textContent;
  const label = () => heading().split(' · ')[0], before = label(), start = performance.now();
  const watch = new MutationObserver(() => {
    if (label() === before || !heading().includes(words)) return;
    watch.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
  });
  watch.observe(plot, {subtree: true, childList: true});
  document.querySelectorAll('.noUi-target')[slider].noUiSlider.set(exponent);
})"""
BARE_WIDGET = """
import ipywidgets as w, numpy as np, plotly.graph_objects as go
count = sum(len(trace.x) for trace in board.figure.data)
layout = {"annotations": [{"text": "0"}], "height": 260}
figure = go.FigureWidget(go.Bar(orientation="h", y=np.arange(count) % 4), layout)
def redraw(change):
    x, base = np.random.rand(2, count).astype("float32")
    figure.plotly_update({"x": [x], "base": [base]}, {"annotations[0].text": str(change.new)}, 0)
slider = w.FloatLogSlider(min=-2, max=2, step=0.01)
slider.observe(redraw, "value")
w.VBox([slider, figure])
"""
THOUSAND = """
from torch import nn
import torch
deep = dplab.Workload(lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(500))),
                      lambda rank, index: torch.ones(4096, 512), lambda model, batch: model(batch).mean())
run = dplab.predict(dplab.estimate(deep, step_ms=200), world_size=1024, link="infiniband-400g", bucket_cap_mb=1)
"""


def move(page, slider, exponents, words, rest_s):
    time.sleep(rest_s)
    return page.evaluate(MOVE, [slider, 2 * slider, next(exponents), words])


def profile_and_analyse(cap, ranks):
    with tempfile.TemporaryDirectory() as folder:
        torchrun("-m", "benchmarks.profiled_job", "gpt", str(cap), folder, ranks=ranks)
        TraceAnalysis(trace_dir=folder)  # its analyses raise on gloo, so the peer is only charged for loading


def releases(folder, server, page):
    exponents = itertools.cycle(EXPONENTS)
    source = "import dplab\nlab = dplab.Lab()\nboard = dplab.dashboard(lab, 'gpt', link=None)\nboard"
    write_notebook(f"{folder}/live.ipynb", source)
    Notebook(page, server, "live.ipynb").run_all()
    board = Board(page)
    board.wait_for("measured")
    rests = itertools.cycle((0.5, 0.57, 0.64))  # so that releases fall at different points of a step

    def release():
        board.press("Run")
        page.get_by_text("Running.").wait_for()
        times = sorted(move(page, 0, exponents, "measured", next(rests)) for _ in range(3))
        board.press("Pause")
        time.sleep(1)
        return times[1]

    with dplab.Lab() as lab:
        arms = {"dplab": release, "bare": partial(bare_step_ms, lab, "gpt", 3, bucket_cap_mb=4)}
        times = interleaved(arms | {"peer": timed(profile_and_analyse, 4, lab.world_size)}, ROUNDS - 2)
    what = "Slider release to painted measured chart, gpt"
    yield compared(what, times["dplab"], "3 bare steps + 150 ms", [3 * ms + 150 for ms in times["bare"]], "1")
    yield compared(what, times["dplab"], "torchrun + profiler + HTA", times["peer"], "0.05")


def drags(folder, server, page):
    runs = {"gpt": "run = dplab.Lab().run('gpt', bucket_cap_mb=3)", "1,000 tensors, 1,024 ranks": THOUSAND}
    for (name, source), (delay_ms, target) in itertools.product(runs.items(), ((0, "1"), (100, "0.5"))):
        notebook = f"{len(name)}-{delay_ms}.ipynb"
        saved = f"import dplab\n{source}\nboard = dplab.dashboard(run)\nboard.slider.value = 4\nboard.wait()\nboard"
        write_notebook(f"{folder}/{notebook}", saved, BARE_WIDGET)
        with slow_connection(server, delay_ms / 1e3) if delay_ms else contextlib.nullcontext(server) as address:
            Notebook(page, address, notebook).run_all()
            page.wait_for_function("document.querySelectorAll('.js-plotly-plot').length == 3")
            arms = {
                "dplab": partial(move, page, 0, itertools.cycle(EXPONENTS), "predicted", 0.25),
                "bare": partial(move, page, 1, itertools.cycle(EXPONENTS), "", 0.25),
            }
            interleaved(arms, 3)
            times = interleaved(arms, 3 * ROUNDS)
        what = f"Drag to painted prediction, {name}, {delay_ms} ms added to a round trip"
        yield compared(what, times["dplab"], "bare FigureWidget", times["bare"], target)


def run():
    logging.disable(logging.WARNING)  # HTA reports each file
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as server, chromium(height=2000) as page:
        yield from releases(folder, server, page)
        yield from drags(folder, server, page)
