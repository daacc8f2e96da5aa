"""Until the chart is painted, in Chromium."""

import itertools

from support.browser import Notebook, write_notebook

from benchmarks.harness import timed, versus
from benchmarks.surface.cases import BETWEEN, GPU, SEQUENCE_LENGTH, WITHIN

ROUNDS = 6
# Runs `action`, then resolves after the first frame in which `place` holds a chart that is new, or has a new heading.
PAINTED = """([place, action]) => new Promise((resolve, reject) => {
  const chart = () => document.querySelectorAll('.jp-CodeCell')[place].querySelector('.js-plotly-plot:has(.point)');
  const heading = () => chart()?.querySelector('.annotation-text')?.textContent;
  const before = chart(), words = heading(), start = performance.now();
  const look = () => chart() && (chart() !== before || heading() !== words)
    ? setTimeout(() => resolve(performance.now() - start)) : requestAnimationFrame(look);
  setTimeout(() => reject(Error(`Nothing was painted after ${action}`)), 60000);
  eval(action);
  look();
})"""
SETUP = """
import dplab, ipywidgets, plotly.graph_objects as go
from dplab.view.charts.gantt import static_figure
from dplab.workloads.hugging_face import causal_lm
finished = static_figure([dplab.load({recording!r})])
cluster = dplab.Link.two_level(within={within!r}, between={between!r})
plan = dplab.plan(causal_lm({config!r}, {length}), gpu={gpu!r}, world_size={gpus}, link=cluster,
                  global_batch_size=16 * {gpus})
"""
CELLS = {
    "figure": "go.Figure(finished)",
    "run": "dplab.load({recording!r})",
    "dashboard": "dplab.dashboard({recording!r})",
    "plan": "plan",
    "interact": "_ = ipywidgets.interact(lambda x: go.Figure(go.Scatter(y=[1, x], mode='markers')), x=(0, 99))",
}


def pages(case, server, page):
    def opened(file):
        page.goto(file.as_uri())
        page.locator(".js-plotly-plot .point").first.wait_for(state="attached")

    ours, plain = (timed(opened, case.folder / "out" / name) for name in ("page.html", "plotly.html"))
    yield versus(f"Opening the exported page, {case.name}", ours, "Plotly's page", plain, ROUNDS)

    names = {"recording": str(case.folder / "before"), "config": case.config, "gpus": case.gpus, "gpu": GPU}
    names |= {"within": WITHIN, "between": BETWEEN, "length": SEQUENCE_LENGTH}
    write_notebook(case.folder / "cells.ipynb", *(cell.format(**names) for cell in (SETUP, *CELLS.values())))
    page.set_viewport_size({"width": 1366, "height": 5000})
    (notebook := Notebook(page, server, f"{case.folder.name}/cells.ipynb")).run_all()

    def painted(cell, action):
        notebook.wait_until_idle()
        page.wait_for_timeout(1000)  # a dashboard prepares its slider after it has drawn
        return page.evaluate(PAINTED, [list(CELLS).index(cell) + 1, action])

    def rerun(cell):
        select = "window.jupyterapp.shell.currentWidget.content.activeCellIndex = place"
        return lambda: painted(cell, f"{select}; window.jupyterapp.commands.execute('notebook:run-cell')")

    def moved(cell, moves):
        handle = "document.querySelectorAll('.jp-CodeCell')[place].querySelectorAll('.noUi-handle')[{}]"
        press = handle + ".dispatchEvent(new KeyboardEvent('keydown', {{key: 'Arrow{}'}}))"
        return lambda: painted(cell, press.format(*next(moves)))

    for cell, what in (("run", "A recording as a cell's value"), ("dashboard", "A recording's dashboard")):
        yield versus(f"{what}, painted, {case.name}", rerun(cell), "Plotly's figure", rerun("figure"), ROUNDS)
    # GPUs, batch and network in turn, so that no position comes twice.
    plan, bare = (
        moved("plan", itertools.cycle([(0, "Right"), (1, "Right"), (2, "Left")])),
        moved("interact", itertools.repeat((0, "Right"))),
    )
    yield versus(f"A plan's slider, painted, {case.name}", plan, "`interact` with a figure", bare, ROUNDS)
    page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
