"""The lab under a real ipykernel."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from jupyter_client import KernelManager
from support.browser import write_notebook
from support.processes import alive, eventually

SET_UP = """
import time, torch, dplab
lab = dplab.Lab(2, "cpu")
def workload(model=lambda: torch.nn.Linear(4, 4), delay=0.0):
    data = lambda rank, index: (time.sleep(delay), torch.ones(2, 4))[1]
    return dplab.Workload(model, data, lambda model, batch: model(batch).sum())
"""


class Kernel:
    def __init__(self):
        self.manager = KernelManager()
        self.manager.start_kernel()
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.value(SET_UP)

    def run(self, code, interrupt_on=None):
        """The reply, and all text that the cell showed."""
        shown = []

        def collect(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain") or content.get("evalue", ""))
            if interrupt_on and interrupt_on in content.get("text", "") and not hasattr(collect, "done"):
                collect.done = True
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, timeout=120, output_hook=collect, stop_on_error=False)
        return reply["content"], "".join(shown)

    def value(self, code):
        reply, shown = self.run(code)
        assert reply["status"] == "ok", shown
        return shown

    def pids(self):
        return [int(pid) for pid in re.findall(r"\d+", self.value("lab.pids"))]


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_a_class_redefined_in_a_cell(kernel):
    for width in (3, 5):
        kernel.value(f"class Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(4, {width})")
        assert kernel.value("lab.run(workload(Net), steps=1).facts.parameters[0].shape") == f"({width}, 4)"


def test_lazy_imports_and_annotations_in_a_cell(kernel):
    kernel.value("lazy import colorsys\nlazy from fractions import Fraction")
    kernel.value("def own(rank: int, device: NeverImported): return str(Fraction(rank, 2)), colorsys.__name__")
    assert kernel.value("lab.call(own)[1]") == "('1/2', 'colorsys')"


def test_an_interrupt_keeps_the_finished_steps(kernel):
    code = """
def talking(rank, index):
    time.sleep(0.02)
    index == 8 and print("well under way")
    return torch.ones(2, 4)
lab.run(dplab.Workload(workload().model, talking, workload().loss), steps=10**6)
"""
    reply, _ = kernel.run(code, interrupt_on="well under way")
    assert reply["ename"] == "KeyboardInterrupt"
    assert int(kernel.value("len(lab.last.losses)")) >= 5
    assert kernel.value("len(lab.run(workload(), steps=2).losses)").endswith("2")


def test_an_interrupt_ends_a_hang(kernel):
    before = kernel.pids()
    reply, _ = kernel.run("lab.call(lambda *_: (print('stuck'), time.sleep(3600)))", interrupt_on="stuck")
    assert reply["ename"] == "KeyboardInterrupt"
    eventually(lambda: not alive(before))


def test_the_traceback_shows_the_line_in_the_cell(kernel):
    kernel.value("class Broken(torch.nn.Linear):\n    def forward(self, inputs):\n        return inputs.no_such_thing")
    reply, _ = kernel.run("lab.run(workload(lambda: Broken(4, 4)))")
    assert reply["ename"] == "WorkerError"
    assert re.search(r"Cell In\[\d+\], line 3, in forward\n +return inputs.no_such_thing", reply["evalue"])


def test_a_dashboard_streams_during_other_cells_and_survives_their_interrupt(kernel):
    kernel.value("board = dplab.dashboard(lab, workload(delay=0.01)); board.wait();")
    pids = kernel.pids()
    kernel.run("before = board.stream.history[-1].step; print('asleep'); time.sleep(3600)", interrupt_on="asleep")
    kernel.value("while board.stream.history[-1].step < before + 20: time.sleep(0.01)")
    assert kernel.pids() == pids


def test_a_dashboard_cell_rerun_leaves_one_dashboard(kernel):
    count = """
import gc, threading, ipywidgets
gc.collect()
figures = sum(type(o).__name__ == "Chart" and not isinstance(o, type) for o in gc.get_objects())
len(ipywidgets.widgets.widget._instances), figures, sum(t.name == "dplab-renderer" for t in threading.enumerate())
"""
    counts = []
    for _ in range(10):
        kernel.value("board = dplab.dashboard(lab, workload(delay=0.02)); board.wait();")
        counts.append(kernel.value(count))
    assert counts[-1] == counts[1]
    kernel.value("board.close()")


def test_a_killed_kernel_takes_even_stopped_workers_with_it(kernel):
    kernel.value("import os\nif not (fork := os.fork()):\n    time.sleep(20); os._exit(0)")
    fork, pids = int(kernel.value("fork")), kernel.pids()
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    time.sleep(3)
    assert not alive(pids)
    os.kill(fork, signal.SIGKILL)


def test_a_background_failure_fails_the_notebook_under_nbval(tmp_path):
    start = "board = dplab.dashboard(lab, workload(lambda: 1 / 0))"
    path = write_notebook(tmp_path / "n.ipynb", SET_UP, start + "\nwhile not board.error: time.sleep(0.1)")
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", path]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in result.stdout
    assert "ZeroDivisionError" in result.stdout
