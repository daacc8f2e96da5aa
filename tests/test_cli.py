import gzip
import json
import math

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
    (tmp_path / "job.py").write_text("from support import models\nworkload = models.with_slow_backward()")
    options = (
        "--json",
        "--device=cpu",
        "--link=ethernet-1g",
        "--rounds=6",
        "--budget-s=40",
        '--candidates=[{"bucket_cap_mb": 0.5}]',
    )
    answer = json.loads(dplab_("tune", tmp_path / "job.py", *options).stdout)
    assert answer["kwargs"] == {"bucket_cap_mb": 0.5} and answer["gain"]["low"] > 0 and "emulated" in answer["source"]
    assert "bucket_cap_mb=0.5" in answer["code"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "mlp", "--bucket-cap-mb", "-1"], "bucket_cap_mb=-1"),
        (["run", "mlp", "--stpes", "3"], "Did you mean 'steps'"),
        (["run", "missing.py:x"], "missing.py"),
        (["report", "nowhere"], "Cannot open nowhere: there is no such"),
        (["tune", "runs/before"], "For a recording, dplab report"),
        (["plan", "gpt2", "--gpu=h200", "--world-size=8", "--global-batch-size=8"], "need --link"),
    ],
)
def test_errors_are_one_line_and_exit_with_2(arguments, words):
    result = dplab_(*arguments)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert words in result.stderr


def test_a_training_script_is_not_run_in_search_of_a_workload(tmp_path):
    (tmp_path / "train.py").write_text(f"open({str(tmp_path / 'checkpoint')!r}, 'w')")
    result = dplab_("tune", tmp_path / "train.py")
    assert result.exit_code == 2 and "use dplab record" in result.stderr and not (tmp_path / "checkpoint").exists()


def write_trace(path):
    events = [{"ph": "X", "cat": "cpu_op", "name": "Optimizer.step#SGD", "ts": 0, "dur": 900, "tid": 1}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events, "distributedInfo": {"rank": 0, "world_size": 2}}))
    return path


def test_no_output_replaces_an_input(tmp_path, gpt_run):
    trace, job = write_trace(tmp_path / "traces" / "trace.json"), tmp_path / "job.py"
    (link := tmp_path / "link.json").symlink_to(trace)
    job.write_text("from support import models\nworkload = models.small()")
    gpt_run.save(other := tmp_path / "20270101-000000000-abcd.rank1.dplab")
    before = {file: file.read_bytes() for file in (trace, job, other)}
    for arguments in (
        ("report", trace.parent, "--trace", trace),
        ("report", trace.parent, "--html", tmp_path / "new.html", "--trace", link),
        ("report", trace, "--html", other),
        ("run", job, "--out", job),
    ):
        result = dplab_(*arguments)
        assert (result.exit_code, "would be lost" in result.stderr) == (2, True)
    with pytest.raises(ValueError, match="would be lost"):
        dplab.load(trace.parent).save(trace)
    assert dplab_("report", trace, "--html", tmp_path / "x", "--trace", tmp_path / "x").exit_code == 2
    assert {file: file.read_bytes() for file in before} == before
    assert not (tmp_path / "new.html").exists()


def test_an_output_that_cannot_be_written_is_refused_before_measuring(tmp_path, monkeypatch):
    monkeypatch.setattr(dplab, "Lab", None)
    (tmp_path / "file").touch()
    for out, words in ((tmp_path, "is a folder"), (tmp_path / "file" / "run", "not a folder")):
        result = dplab_("run", "mlp", "--out", out)
        assert (result.exit_code, words in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("deep.json", lambda: b"[" * 10**6 + b"]" * 10**6, "nested"),
        ("bomb.json.gz", lambda: gzip.compress(b"[") + gzip.compress(b" " * 2**24) * 600, "times its size"),
        ("job.py", lambda: b"\nimport no_such_module as workload", "line 2, could not be run: ModuleNotFoundError"),
        ("job.py", lambda: b"def broken(:", "SyntaxError"),
        ("job.py", lambda: b"raise SystemExit(1); workload = 1", "SystemExit"),
    ],
)
def test_a_bad_file_is_one_line_and_never_exit_code_1(tmp_path, name, content, words):
    (file := tmp_path / name).write_bytes(content())
    result = dplab_("run", file) if name.endswith(".py") else dplab_("compare", file, file)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert words in result.stderr


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_nan_loss_is_a_finding_in_valid_json(lab, tmp_path):
    run = lab.run(models.small(loss=lambda model, batch: models.mse(model, batch) * math.nan), steps=2)
    run.save(tmp_path / "run")
    answer = strict_json(dplab_("report", tmp_path / "run", "--json").stdout)
    assert (answer["summary"]["loss"], answer["findings"][0]["name"]) == (None, "nan_loss")
    assert "nan_loss" not in [finding.name for finding in dplab.diagnose(dplab.predict(run))]


def test_what_a_trace_does_not_show_is_unknown(tmp_path):
    trace = write_trace(tmp_path / "trace.json")
    answer = strict_json(dplab_("report", trace, "--json").stdout)
    assert [answer["summary"][name] for name in ("samples_per_s", "peak_bytes", "sent_bytes")] == [None] * 3
    assert answer["findings"] == []
    assert dplab.load(trace).steps[["samples", "peak_bytes", "sent_bytes"]].isna().all(axis=None)
    assert dplab.estimate("mlp", step_ms=10).summary().isna()["mfu"]
