"""The first notebook in real JupyterLab, used as a person would."""

import re
import sys

import pytest
from playwright.sync_api import expect
from support.browser import Board, Notebook, chromium, jupyterlab

from dplab import workloads
from dplab.core import buckets

pytestmark = pytest.mark.browser


def test_the_first_notebook(tmp_path, gpt_run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert workloads.create("gpt").name == gpt_run.facts.workload
    order = [index for bucket in gpt_run.facts.buckets for index in bucket]

    with jupyterlab(tmp_path, command=(sys.executable, "-m", "dplab", "lab")) as server, chromium() as page:
        notebook = Notebook(page, server)
        notebook.run_all()
        assert notebook.errors() == []
        board = Board(page)
        board.wait_for("default cap", "measured on an emulated link")
        expect(board.bars("transfer")).to_have_count(2 * 2)
        assert board.chart.bounding_box()["width"] == pytest.approx(board.root.bounding_box()["width"], abs=20)

        board.press("Pause")
        board.drag(0.6)
        board.wait_for("MiB", "predicted")
        page.mouse.up()
        board.press("Run")
        board.wait_for("MiB", "measured")
        cap = float(re.search(r"cap ([\d.]+) MiB", board.heading())[1])
        count = len(buckets.layout(gpt_run.facts.parameters, order, gpt_run.settings.changed(bucket_cap_mb=cap)))
        assert count > 2
        expect(board.bars("transfer")).to_have_count(2 * count)
        expect(board.root).to_contain_text("prediction was")

        board.press("Pause")
        page.wait_for_timeout(3000)  # for the last frames
        board.click(board.bars("transfer").last)
        expect(board.root.locator("details")).to_contain_text("embed.weight (tied to head.weight)")

        shown = board.heading()
        notebook.command("docmanager:save")
        page.wait_for_timeout(1500)
        page.reload()
        board.wait_for("measured")
        assert board.heading() == shown
        expect(board.bars("transfer")).to_have_count(2 * count)
        assert (tmp_path / "01_dashboard.ipynb").stat().st_size < 1_000_000  # a widget's state is 5 MB

        board.click(board.root.locator(".subplot.x2y2 .point").first)
        board.wait_for("default cap", "measured")
        board.press("Pin")
        expect(board.bars("transfer")).to_have_count(2 * 2 * 2)


def test_the_exported_page_needs_no_network(gpt_run, tmp_path):
    gpt_run.to_html(path := tmp_path / "run.html")
    with chromium() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        expect(page.locator(".annotation-text").first).to_contain_text("gpt-tiny")
        assert requests == [path.as_uri()]
