"""Does the dashboard draw, every time, on a machine whose cores are all busy?"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

from playwright.sync_api import TimeoutError as NotDrawn
from support.browser import Board, Notebook, chromium, jupyterlab, write_notebook

from benchmarks.harness import Row

OPENS = 30


@contextlib.contextmanager
def busy_cores():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def run():
    seconds = []
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as server, chromium() as page, busy_cores():
        for number in range(OPENS):  # each on a new page, with a new kernel and new workers
            write_notebook(f"{folder}/{number}.ipynb", "import dplab\ndplab.dashboard(lab := dplab.Lab(), 'gpt')")
            notebook = Notebook(page, server, f"{number}.ipynb")
            start = time.perf_counter()
            notebook.run_all()
            with contextlib.suppress(NotDrawn, AssertionError):
                board = Board(page)
                board.step()
                drawn_s = time.perf_counter() - start
                assert board.keeps_moving()
                seconds.append(drawn_s)
            page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    took = f"from Run All to the first bars: median {statistics.median(seconds):.0f} s, worst {max(seconds):.0f} s"
    yield Row(
        "Opens that draw and keep moving, with every core busy", f"{len(seconds)} of {OPENS}", took, "", "30 of 30"
    )
