"""Real JupyterLab at its default settings, in a window of 1366 x 768, used as a person would."""

import re
import sys

import pytest
from playwright.sync_api import expect
from support import timelines
from support.browser import Board, Notebook, chromium, delay_scripts, jupyterlab, slow_connection, write_notebook

import dplab
from dplab import workloads
from dplab.costs import buckets

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

LIVE = "import dplab, time\nboard = dplab.dashboard(lab := dplab.Lab(2, 'cpu'), 'mlp', bucket_cap_mb=4)\nboard"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with jupyterlab(folder := tmp_path_factory.mktemp("notebooks")) as server:
        yield folder, server


@pytest.fixture
def page():
    with chromium() as page:
        yield page
        page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")


def run_cells(page, served, request, *cells, server=None):
    folder, direct = served
    notebook = Notebook(page, server or direct, write_notebook(folder / f"{request.node.name}.ipynb", *cells).name)
    notebook.command("notebook:run-all-cells")
    return notebook


def reload(notebook):
    notebook.command("docmanager:save")
    notebook.page.wait_for_function("!window.jupyterapp.shell.currentWidget.context.model.dirty")
    notebook.page.wait_for_timeout(1000)  # for the workspace
    notebook.page.reload()


def opacities(bars):
    return bars.evaluate_all("bars => bars.map(bar => Number(getComputedStyle(bar).opacity))")


def test_the_first_notebook(tmp_path, gpt_run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert workloads.create("gpt").name == gpt_run.facts.workload
    order = [index for bucket in gpt_run.facts.buckets for index in bucket]

    with jupyterlab(tmp_path, command=(sys.executable, "-m", "dplab", "lab")) as server, chromium() as page:
        notebook = Notebook(page, server)
        notebook.command("application:toggle-left-area")  # open again, as by default
        notebook.run_all()
        assert notebook.errors() == []
        board = Board(page)
        board.wait_for("default cap", "measured on an emulated link")
        for part in (board.status, board.chart):
            expect(part).to_be_in_viewport(ratio=0.99)
        expect(board.bars("transfer")).to_have_count(2 * 2)
        expect(board.trends.locator("image")).to_have_count(1)
        whole, last = board.root.bounding_box(), board.trends.bounding_box()
        assert board.chart.locator("svg").first.bounding_box()["width"] == pytest.approx(whole["width"], abs=20)
        assert last["y"] + last["height"] - whole["y"] < page.locator(".jp-Notebook").bounding_box()["height"]

        board.press("Pause")
        board.drag(0.6)
        board.wait_for("MiB", "predicted")
        expect(board.status).to_contain_text("Drawn: a prediction")
        page.mouse.up()
        board.press("Run")
        board.wait_for("MiB", "measured")
        cap = float(re.search(r"cap ([\d.]+) MiB", board.heading())[1])
        count = len(buckets.layout(gpt_run.facts.parameters, order, gpt_run.settings.changed(bucket_cap_mb=cap)))
        assert count > 2
        expect(board.bars("transfer")).to_have_count(2 * count)
        expect(board.status).to_contain_text("prediction was")

        board.press("Pause")
        page.wait_for_timeout(3000)  # for the last frames
        board.click(board.bars("transfer").last)
        expect(board.root.locator("details")).to_contain_text("embed.weight (tied to head.weight)")

        shown = board.heading()
        reload(notebook)
        board.wait_for("measured")
        assert board.heading() == shown
        expect(board.bars("transfer")).to_have_count(2 * count)
        expect(page.get_by_text("model not found")).to_have_count(0)
        assert (tmp_path / "01_dashboard.ipynb").stat().st_size < 1_000_000  # a widget's state is 2 MB

        board.click(board.trends.locator(".subplot.x2y2 .point").first)
        board.wait_for("default cap", "measured")
        board.press("Pin")
        expect(board.bars("transfer")).to_have_count(2 * 2 * 2)


@pytest.mark.slow
def test_bars_move_although_every_script_is_late_and_the_kernel_busy(page, served, request):
    """Plotly's, and also the widget's own, which anywidget gives only 2 s."""
    delay_scripts(page, 4, least_bytes=0)
    notebook = run_cells(page, served, request, LIVE, "time.sleep(600)")
    board = Board(page)
    board.root.evaluate("root => root.scrollIntoView()")
    assert board.keeps_moving()
    board.drag(0.3)  # the kernel hears nothing of this
    board.wait_for("predicted")
    page.mouse.up()
    notebook.command("notebook:interrupt-kernel")
    board.wait_for("measured")
    reload(notebook)
    assert board.keeps_moving()


@pytest.mark.slow
def test_bars_move_and_clicks_land_on_a_slow_cpu_behind_a_slow_connection(page, served, request):
    with slow_connection(served[1], 0.1) as server:
        notebook = Notebook(page, server, write_notebook(served[0] / "slow.ipynb", LIVE).name)
        page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 6})
        notebook.run_all()
        board = Board(page)
        assert board.keeps_moving()
        page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 1})
        for _ in range(3):
            dot = board.trends.locator(".subplot.x2y2 .point").first
            board.click(dot, held_ms=1500)  # long enough for a frame to arrive meanwhile
            expect(board.status).to_contain_text("Holding step")
            step = board.step()
            expect(board.status).to_contain_text(f"Drawn: step {step},")
            board.press("Run")
            expect(board.status).not_to_contain_text(f"Drawn: step {step},")
        page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
        page.goto("about:blank")


def test_scrolling_a_second_view_a_refusal_and_a_restart(page, served, request):
    notebook = run_cells(page, served, request, LIVE, *["print(*range(40), sep='\\n')"] * 30)
    expect(page.locator(".jp-InputPrompt").last).to_contain_text("31")
    board = Board(page)
    for scroll in ("at.scrollHeight", "0"):
        page.locator(".jp-WindowedPanel-outer").evaluate(f"at => at.scrollTo(0, {scroll})")
        page.wait_for_timeout(1500)
    assert board.keeps_moving()
    expect(board.chart).to_be_in_viewport()

    board.root.get_by_text("more settings").click()
    board.root.get_by_label("gradient_dtype").select_option("bf16")
    board.root.get_by_label("powersgd_rank").select_option("4")
    expect(board.status.get_by_text("Not applied")).to_be_in_viewport()
    expect(board.root.get_by_label("powersgd_rank")).to_have_value("off")

    page.locator(".jp-InputPrompt").first.click()
    notebook.command("notebook:create-output-view")
    expect(page.locator(".dplab-gantt.js-plotly-plot")).to_have_count(2)
    assert Board(page, 1).keeps_moving()

    page.evaluate(
        """() => { const kernels = window.jupyterapp.serviceManager.kernels;
                   return Promise.all([...kernels.running()].map(model => kernels.connectTo({model}).restart())) }"""
    )
    expect(board.status).to_contain_text("Rerun this cell")
    expect(board.status).not_to_contain_text("Running")


def test_pointing_lights_layers_and_the_map_opens_a_step(page, served, request, gpt_run):
    gpt_run.save(served[0] / "gpt")
    timelines.cluster(512, 40, lambda rank, step: 50 * (rank == 317)).save(served[0] / "cluster")
    page.add_init_script(
        """const create = URL.createObjectURL; window.large = 0;
        URL.createObjectURL = blob => (window.large += blob.size > 3e6, create(blob))"""
    )
    notebook = run_cells(page, served, request, "import dplab; dplab.dashboard('gpt')", "dplab.dashboard('cluster')")
    board, cluster = Board(page), Board(page, 1)
    board.wait_for("measured")
    board.bars("transfer").nth(2).hover(force=True)
    expect(board.bars("forward").first).to_have_css("opacity", "0.25")
    hovers = board.chart.evaluate("chart => chart.data.find(trace => trace.name == 'layers').hovertext")
    lit = {
        re.search("gradients of (.*?)<", hover)[1]
        for hover, own in zip(hovers, opacities(board.bars("layers")), strict=True)
        if own == 1
    }
    filling = {".".join(name.split(".")[:2]) for name in gpt_run.buckets["parameters"][2]}
    assert all(any(layer in title for title in lit) for layer in filling) and not any("blocks.0" in own for own in lit)
    expect(board.root.locator(".dplab-words [title]", has_text="queued")).to_have_attribute("title", re.compile("full"))

    def axis():
        return board.chart.evaluate("chart => chart.layout.xaxis.range")

    box, whole = board.bars("backward").first.bounding_box(), axis()
    page.mouse.move(box["x"], box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 100, box["y"] + 5, steps=4)
    page.mouse.up()
    zoomed = axis()
    board.root.get_by_label("link").select_option("0.5 Gb/s")
    board.wait_for("predicted", "0.5 Gb/s")
    assert axis() == zoomed != whole
    page.mouse.dblclick(box["x"], box["y"] + 5)
    page.wait_for_function(
        "ms => document.querySelector('.dplab-gantt').layout.xaxis.range[1] > ms", arg=1.2 * whole[1]
    )

    cells = cluster.trends.locator("image")
    expect(cluster.trends.locator(".y3tick", has_text="317")).to_have_count(1)
    cells.scroll_into_view_if_needed()
    box = cells.bounding_box()
    page.mouse.click(box["x"] + box["width"] * 30.5 / 40, box["y"] + box["height"] * 317 / 512, delay=100)
    expect(cluster.status).to_contain_text("Holding step 30")
    expect(cluster.chart).to_contain_text("(rank 317)")
    assert page.evaluate("window.large") == 1

    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(cluster.status).to_contain_text("Rerun this cell")
    assert notebook.errors() == []


def test_a_plotly_that_does_not_load_is_explained(page, served, request, gpt_run):
    gpt_run.save(served[0] / "gpt")
    broken = "import dplab, plotly.offline\nplotly.offline.get_plotlyjs = lambda: 'throw Error(`<b>no</b>`)'"
    run_cells(page, served, request, f"{broken}\ndplab.dashboard('gpt')")
    expect(Board(page).status).to_contain_text("cannot be drawn: Error: <b>no</b>")
    expect(Board(page).status).to_contain_text("pip install")


@pytest.mark.parametrize("missing", [["anywidget"], ["anywidget", "@jupyter-widgets/jupyterlab-manager"]], ids=len)
def test_a_missing_extension_is_named(tmp_path, gpt_run, missing):
    gpt_run.save(tmp_path / "gpt")
    write_notebook(tmp_path / "a.ipynb", "import dplab; dplab.dashboard('gpt')")
    with jupyterlab(tmp_path, disabled=missing) as server, chromium() as page:
        Notebook(page, server, "a.ipynb").run_all()
        expect(page.get_by_text("pip install ipywidgets anywidget")).to_be_visible()


def test_the_exported_page_has_the_slider_and_needs_no_network(page, gpt_run, tmp_path):
    gpt_run.to_html(path := tmp_path / "run.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    board = Board(page)
    board.wait_for("gpt-tiny", "cap 2 MiB", "measured")
    page.get_by_role("slider").fill("0")
    board.wait_for("cap 1 MiB", "predicted")
    expect(board.bars("transfer")).to_have_count(2 * len(dplab.predict(gpt_run, bucket_cap_mb=1).buckets))
    board.press("Back to the run")
    board.wait_for("cap 2 MiB", "measured")
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_a_plan_is_drawn_and_its_slider_plans_again(page, served, request):
    plan = "dplab.plan('gpt2', gpu='v100-16gb', world_size=8, link='nvlink-a100', global_batch_size=128)"
    run_cells(page, served, request, f"import dplab\n{plan}")
    heading = page.locator(".js-plotly-plot .annotation-text").first
    expect(heading).to_contain_text("on 8 × V100", timeout=60_000)
    page.locator(".noUi-handle").first.press("ArrowRight")
    expect(heading).to_contain_text("on 16 × V100", timeout=60_000)
    assert page.locator(".js-plotly-plot .scatterlayer .point").count() > 20
    expect(page.locator(".widget-html table")).to_contain_text("tokens/s")
