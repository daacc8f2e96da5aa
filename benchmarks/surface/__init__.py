"""Every feature through every interface, beside its floor, on inputs that nothing was tuned on."""

import tempfile
from pathlib import Path

from support.browser import chromium, jupyterlab

from benchmarks.surface import in_browser, in_python, in_shell
from benchmarks.surface.cases import cases


def run():
    yield from in_shell.start_up()
    yield from in_python.in_a_lab()
    with tempfile.TemporaryDirectory() as name:
        both = cases(folder := Path(name))
        for case in both:
            yield from in_python.results(case)
            yield from in_python.plans(case)
            yield from in_shell.commands(case)
        with jupyterlab(folder) as server, chromium(height=2000) as page:
            for case in both:
                yield from in_browser.pages(case, server, page)
