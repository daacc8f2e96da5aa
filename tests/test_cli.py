import json
import time

import pytest
from support import models
from typer.testing import CliRunner

import dplab
from dplab.cli import app


def dplab_(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_run_and_report(tmp_path):
    (tmp_path / "my job.py").write_text("from support import models\nmine = models.wide()")
    settings = ["--steps=2", "--bucket-cap-mb", "1", "--static-graph", "--link", "ethernet-1g", "--device", "cpu"]
    ran = dplab_("run", f"{tmp_path}/my job.py:mine", "--out", tmp_path / "a", *settings)
    assert "cap 1 MiB, static graph (4 buckets)" in ran.stdout, ran.output
    report = dplab_("report", tmp_path / "a", "--json", "--html", tmp_path / "a.html", "--trace", tmp_path / "a.json")
    answer = json.loads(report.stdout)
    assert (answer["steps"], "emulated" in answer["source"]) == (2, True)
    assert answer["summary"]["transfer_ms"] > 30
    assert "Diagnosis" in (tmp_path / "a.html").read_text()
    assert dplab_("report", tmp_path / "a", "--html", tmp_path / "a").exit_code == 2


def test_tune_prints_json(tmp_path):
    (tmp_path / "job.py").write_text("from support import models\nworkload = models.small()")
    result = dplab_(
        "tune", tmp_path / "job.py", "--json", "--device=cpu", "--link=ethernet-1g", "--rounds=4", "--candidates=[]"
    )
    assert json.loads(result.stdout)["kwargs"] == {}


def test_compare_fails_only_beyond_the_threshold_and_the_noise(lab, tmp_path):
    for name, gbps in (("fast", 1e-3), ("slow", 4e-4)):
        lab.run(models.small(), steps=8, link=dplab.Link(gbps=gbps)).save(tmp_path / name)
    fast, slow = tmp_path / "fast", tmp_path / "slow"
    pairs = [(fast, slow), (slow, fast), (fast, fast, "--threshold=0"), (fast, slow, "--threshold=400")]
    assert [dplab_("compare", *pair).exit_code for pair in pairs] == [1, 0, 0, 0]


def test_compare_sees_stalls_that_the_median_hides(lab, tmp_path):
    for name, stall_s in (("even", 0), ("stalling", 0.3)):

        def data(rank, index, stall_s=stall_s):
            time.sleep(0.03 + stall_s * (index % 6 == 5))
            return models.regression_batch(rank, index)

        lab.run(models.small(data=data), steps=18).save(tmp_path / name)
    result = dplab_("compare", tmp_path / "even", tmp_path / "stalling")
    assert (result.exit_code, "Stalls add" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "mlp", "--bucket-cap-mb", "-1"], "bucket_cap_mb=-1"),
        (["run", "mlp", "--stpes", "3"], "Did you mean 'steps'"),
        (["run", "missing.py:x"], "missing.py"),
        (["report", "nowhere"], "nowhere"),
    ],
)
def test_errors_are_one_line_and_exit_with_2(arguments, words):
    result = dplab_(*arguments)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert words in result.stderr
