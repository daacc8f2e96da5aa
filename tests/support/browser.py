"""A real JupyterLab on loopback, in a real Chromium. The benchmarks use it too."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = os.environ.get("DPLAB_CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
          "--disable-component-update", "--disable-sync"]  # fmt: skip
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


def write_notebook(path, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, path)
    return path


@contextlib.contextmanager
def chromium(width=1366, height=768):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        yield page
        browser.close()


@contextlib.contextmanager
def jupyterlab(folder, theme="JupyterLab Light", command=(sys.executable, "-m", "jupyterlab"), disabled=()):
    """Yields the server's address and token. `disabled` names extensions."""
    with tempfile.TemporaryDirectory() as home:
        for name, settings in (_SETTINGS | {"@jupyterlab/apputils-extension/themes": {"theme": theme}}).items():
            file = Path(home, "settings", f"{name}.jupyterlab-settings")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings))
        Path(home, "labconfig").mkdir()
        Path(home, "labconfig", "page_config.json").write_text(
            json.dumps({"disabledExtensions": dict.fromkeys(disabled, True)})
        )
        token = secrets.token_hex(16)
        places = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
        environment = os.environ | dict.fromkeys(places, home)
        environment |= {"JUPYTERLAB_SETTINGS_DIR": f"{home}/settings", "JUPYTER_TOKEN": token}
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.expose_app_in_browser=True",
                   "--LabApp.extension_manager=readonly", "--log-level=ERROR"]  # fmt: skip
        server = subprocess.Popen([*command, *options], cwd=folder, env=environment)
        try:
            while not (announced := [f for f in Path(home).glob("jpserver-*.json") if f.stat().st_size]):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            yield json.loads(announced[0].read_text())["url"], token
        finally:
            server.terminate()
            server.wait(30)


@contextlib.contextmanager
def slow_connection(server, round_trip_s):
    """The same server, behind a relay on loopback that delays everything in both directions."""
    url, token = server

    async def relay(reader, writer):
        with contextlib.suppress(OSError):
            while chunk := await reader.read(2**20):
                loop.call_later(round_trip_s / 2, writer.write, chunk)
        loop.call_later(round_trip_s / 2, writer.close)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    async def close():
        listener.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    listener = asyncio.run_coroutine_threadsafe(asyncio.start_server(connect, "127.0.0.1", 0), loop).result()
    try:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/", token
    finally:
        asyncio.run_coroutine_threadsafe(close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def delay_scripts(page, seconds, least_bytes):
    """Scripts that the page makes from blobs of at least that size start late, as on a busy machine."""
    page.add_init_script(
        f"""const create = URL.createObjectURL;
        URL.createObjectURL = blob => create(blob.size < {least_bytes} || !blob.type.includes("javascript") ? blob
            : new Blob([`await new Promise(go => setTimeout(go, {1000 * seconds}));`, blob], {{type: blob.type}}));"""
    )


class Notebook:
    def __init__(self, page, server, name=None):
        self.page = page
        url, token = server
        # A new workspace has no other notebook open.
        place = f"lab/workspaces/{secrets.token_hex(4)}/tree/{name}" if name else ""
        page.goto(f"{url}{place}?token={token}")
        self.wait_until_idle()
        self.command("application:toggle-left-area")

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def wait_until_idle(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def run_all(self, timeout_s=240):
        self.command("notebook:run-all-cells")
        self.page.wait_for_function(
            """() => {
                const { content } = window.jupyterapp.shell.currentWidget;
                const cells = [...content.model.cells].filter(cell => cell.type === "code");
                const failed = cells.some(cell => cell.outputs.toJSON().some(own => own.output_type === "error"));
                return failed || cells.every(cell => cell.executionCount && cell.executionState !== "running");
            }""",
            timeout=timeout_s * 1000,
            polling=250,
        )

    def errors(self):
        return [text for text in self.page.locator(".jp-OutputArea-output").all_inner_texts() if "Traceback" in text]


class Board:
    def __init__(self, page, number=0):
        self.page = page
        self.root = page.locator(".dplab").nth(number)
        self.chart, self.trends = self.root.locator(".dplab-gantt"), self.root.locator(".dplab-trends")
        self.status = self.root.locator(".dplab-status")

    def heading(self):
        return self.chart.locator(".annotation-text").first.text_content()

    def wait_for(self, *words):
        """Until the chart's heading holds all `words`."""
        pattern = re.compile("".join(f"(?=.*{re.escape(word)})" for word in words))
        expect(self.chart.locator(".annotation-text").first).to_contain_text(pattern, timeout=90_000)

    def step(self):
        self.wait_for("step ")
        return int(re.search(r"step (\d+):", self.heading())[1])

    def keeps_moving(self):
        """Until two later steps have been drawn, with their bars."""
        for _ in range(2):
            expect(self.chart.locator(".annotation-text").first).not_to_contain_text(
                f"step {self.step()}:", timeout=60_000
            )
        return self.bars("forward").count() > 0

    def bars(self, trace):
        """The painted bars of a trace, found by its name."""
        index = self.chart.evaluate(
            """(chart, name) => [...chart.querySelectorAll('.trace.bars')]
                   .findIndex(group => group.__data__[0].trace.name === name)""",
            trace,
        )
        return self.chart.locator(".trace.bars").nth(index).locator(".point path")

    def drag(self, share, steps=8):
        """Move the slider's handle to `share` of its track, and keep holding it."""
        handle = self.root.locator(".noUi-handle")
        handle.scroll_into_view_if_needed()
        grip, track = handle.bounding_box(), self.root.locator(".noUi-base").bounding_box()
        y = grip["y"] + grip["height"] / 2
        self.page.mouse.move(grip["x"] + grip["width"] / 2, y)
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + share * track["width"], y, steps=steps)

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def click(self, element, held_ms=100):
        element.scroll_into_view_if_needed()
        box = element.bounding_box()
        self.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
        self.page.mouse.down()
        self.page.wait_for_timeout(held_ms)
        self.page.mouse.up()
