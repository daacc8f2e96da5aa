import os
from pathlib import Path

import pytest

import dplab

UNTIMED = (
    "training/",
    "workloads/",
    "timeline/",
    "search/test_plan",
    "search/test_frameworks",
    "simulation/test_estimate",
    "simulation/test_repeats",
    "costs/test_bucket_rule",
    "tracing/test_private_names",
    "tracing/test_invisible",
    "tracing/test_groups",
    "runtime/test_kernel",
    "runtime/test_refusals",
    "view/test_browser",
    "view/test_charts",
    "notebooks/",
    "test_docs",
    "test_install",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(UNTIMED) and item.name != "test_hsdp_on_two_by_two":
            item.add_marker("untimed")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("namespaces"):
        from support.hosts import has_namespaces

        if not has_namespaces():
            pytest.skip("needs unshare, ip, and the right to make namespaces")
    if item.get_closest_marker("browser"):
        from support.browser import CHROMIUM

        if not CHROMIUM:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH, or DPLAB_CHROMIUM")


@pytest.fixture(scope="session")
def lab():
    with dplab.Lab(2, "cpu") as lab:
        yield lab


@pytest.fixture(scope="session")
def lab3():
    with dplab.Lab(3, "cpu") as lab:
        yield lab


@pytest.fixture(scope="module")
def lab4():
    with dplab.Lab(4, "cpu") as lab:
        yield lab


@pytest.fixture(scope="session")
def lab1():
    with dplab.Lab(1, "cpu") as lab:
        yield lab


@pytest.fixture(scope="session")
def gpt_run(lab):
    return lab.run("gpt-tiny", steps=4, bucket_cap_mb=2, link=dplab.Link(gbps=1.5))


@pytest.fixture(scope="session")
def samples():
    if not (folder := os.environ.get("DPLAB_SAMPLES")):
        pytest.skip("set DPLAB_SAMPLES to the folder of public traces and nccl-tests output")
    return Path(folder)


@pytest.fixture(autouse=True)
def short_visits(monkeypatch):
    """The tuner's, since the tests' gains are large."""
    monkeypatch.setattr("dplab.search.trials._VISIT_MS", 60.0)
