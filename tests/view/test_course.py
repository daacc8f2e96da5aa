"""Each lesson as a reader meets it: Run All, in a window of 1366 x 768."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import Notebook, chromium, jupyterlab

pytestmark = [pytest.mark.browser, pytest.mark.slow]
LESSONS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_every_chart_has_traces_and_every_guess_an_answer(lesson, tmp_path):
    shutil.copy(lesson, tmp_path)
    with jupyterlab(tmp_path) as server, chromium() as page:
        notebook = Notebook(page, server, lesson.name)
        notebook.run_all()
        assert notebook.errors() == []
        page.set_viewport_size({"width": 1366, "height": 8000})  # JupyterLab draws only the cells in view
        expect((charts := page.locator(".js-plotly-plot")).first).to_be_visible(timeout=60_000)
        for chart in charts.all():
            expect(chart.locator(".trace, .hm").first).to_be_attached(timeout=30_000)
        answers = page.locator(".jp-OutputArea-output.jp-RenderedMarkdown")
        expect(answers).to_have_count(lesson.read_text().count("# The answer"))
        assert not any("nan" in text.split() for text in answers.all_inner_texts())
        page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
