"""dplab outside its checkout."""

import os
import subprocess
import sys
from pathlib import Path

from dplab.cli import copy_notebooks

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_the_main_job_and_carries_the_notebooks(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", tmp_path / "site", ROOT], check=True)
    code = f"""
import pathlib, dplab, dplab.cli
assert dplab.__file__.startswith({str(tmp_path)!r})
dplab.cli.copy_notebooks(pathlib.Path())
with dplab.Lab(2, "cpu") as lab:
    assert all(file == dplab.__file__ for file in lab.call(lambda *_: dplab.__file__))
    assert dplab.dashboard(lab, "mlp").wait().losses
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert {path.name for path in tmp_path.glob("*.ipynb")} == {path.name for path in ROOT.glob("notebooks/*.ipynb")}


def test_notebooks_are_never_overwritten(tmp_path):
    first = copy_notebooks(tmp_path)[0]
    first.write_text("mine")
    assert copy_notebooks(tmp_path)[0].read_text() == "mine"
