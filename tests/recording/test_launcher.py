"""`dplab record`, on scripts that do not import dplab."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import hosts
from support.processes import eventually

import dplab
from benchmarks import diagnosis
from benchmarks.jobs import blind, sighted

ALONE = """
import sys, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4, num_workers=2):
    model(batch).sum().backward()
    optimizer.step()
import sitecustomize
print(sitecustomize.WHOSE, sys.argv[1:], input())
sys.exit(7)
"""
UNTIL_SEEN = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer, seen = torch.optim.SGD(model.parameters()), torch.zeros(1)
while not seen:
    time.sleep(0.02 + 0.06 * dist.get_rank())
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    dist.all_reduce(seen.fill_(os.path.exists("seen")))
dist.destroy_process_group()
"""
JOBS = {job.name: job for job in (*sighted.JOBS, *blind.JOBS)}
# The sighted DeepSpeed jobs first compile a C++ extension, for half a minute.
QUICK = ("plain-spawn-slow_disk", "trainer-find_unused", "lightning-one_slow_disk", "lightning-epochs-accumulate",
         "accelerate-unprepared", "deepspeed_saves")  # fmt: skip


def record(*command, cwd, **options):
    return subprocess.run([*hosts.RECORD, *command], cwd=cwd, capture_output=True, text=True, **options)


def test_a_script_keeps_its_input_output_exit_code_and_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'mine'")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ended = record(sys.executable, "-c", ALONE, "--out", "$a b", cwd=tmp_path, env=environment, input="typed\n")
    assert (ended.returncode, ended.stdout) == (7, "mine ['--out', '$a b'] typed\n")
    assert "Median of 10 steps" in ended.stderr and "dplab report out" in ended.stderr
    assert len(list((tmp_path / "out").iterdir())) == 1  # none from the loader's workers
    assert dplab.load(tmp_path / "out").facts.observed.loader_workers == 2


def test_a_signal_reaches_the_command(tmp_path):
    command = [*hosts.RECORD, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
        assert "No training step was seen: the command failed first, with exit code 143" in process.stderr.read()


def test_a_script_in_place_of_a_command_is_refused(tmp_path):
    ended = record("train.py", cwd=tmp_path)
    assert ended.returncode == 2 and "-- python train.py" in ended.stderr


@pytest.mark.namespaces
def test_the_unedited_example(tmp_path, request, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hosts.torchrun(request.config.rootpath / "docs" / "examples" / "unedited.py", cwd=tmp_path, before=hosts.RECORD)
    run = dplab.load(tmp_path / "out")
    assert (len(run.step_numbers), set(run.tables.steps["samples"])) == (48, {16})
    pauses = run.spans.query("kind in ('evaluation', 'checkpoint')").groupby(["kind", "rank"]).size()
    assert pauses.to_dict() == {("checkpoint", 0): 3, ("evaluation", 0): 3, ("evaluation", 1): 3}


@pytest.mark.namespaces
def test_two_hosts_are_followed_live(tmp_path):
    (tmp_path / "train.py").write_text(UNTIL_SEEN)
    board = dplab.dashboard(tmp_path / "out")
    with ThreadPoolExecutor() as pool:
        job = pool.submit(hosts.torchrun_on_two_hosts, "train.py", cwd=tmp_path, before=hosts.RECORD)
        try:
            eventually(lambda: job.done() or ((run := board.timeline) and len(run.steps) >= 2 * 20), 120)
            assert not job.done() and board.timeline.ranks == [0, 1]
        finally:
            (tmp_path / "seen").touch()
            board.close()
            job.result()
    finding = dplab.diagnose(dplab.load(tmp_path / "out"))[0]
    assert finding.title == "Rank 1 straggles in data" and "host far" in finding.evidence


@pytest.mark.namespaces
@pytest.mark.parametrize("job", [JOBS[name] for name in QUICK], ids=QUICK)
def test_a_job_of_the_scored_table(job, tmp_path):
    ranks = diagnosis.once(job, tmp_path, before=diagnosis.RECORD)
    run = dplab.load(tmp_path / "recording")
    findings = dplab.diagnose(run)
    assert diagnosis.Score(job, findings, 0.0, True, 0.0).is_right, findings
    assert (len(run.step_numbers), run.facts.observed.framework.lower() or "plain") == (
        ranks[0]["steps"],
        job.framework,
    )
    assert diagnosis.clock_error(tmp_path / "recording", ranks) < 0.01
    if job.cause == "find_unused_parameters":
        assert "ddp_find_unused_parameters=False" in findings[0].fix
