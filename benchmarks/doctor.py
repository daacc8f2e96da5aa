"""`dplab doctor` on a healthy machine, and with faults planted from outside its code."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.harness import Row, can_shape

TRIALS = 10
DOCTOR = ["-m", "dplab", "doctor", "--json", "--device=cpu", "--timeout-s=10"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def doctor(launcher=(), shape="true", meddle=None):
    """In a network namespace of its own. `meddle` gets rank 1's process, and is called until the doctor ends."""
    script = f'ip link set lo up && {shape} && exec "$@"'
    command = ["unshare", "-rn", "sh", "-c", script, "sh", sys.executable, *launcher, *DOCTOR]
    environment, start = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, time.perf_counter()
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if meddle:
            while len(ranks := sorted(process.children(), key=lambda own: own.pid)) < 2:
                time.sleep(0.1)
            meddle(ranks[1], process)
        report = json.loads(process.stdout.read())
    return report, process.returncode, time.perf_counter() - start


def half_speed(rank, process):
    """As if another job had its device for half of the time."""
    while process.poll() is None and rank.is_running():
        try:
            for sent in (signal.SIGSTOP, signal.SIGCONT):
                rank.send_signal(sent)
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            return


def freeze(rank, _):
    """Once it has begun to measure."""
    while sum(rank.cpu_times()[:2]) < 6:
        time.sleep(0.1)
    rank.suspend()


def row(what, outcome):
    report, code, seconds = outcome
    failed = [
        own["name"] + f" {own['ranks']}" * bool(own["ranks"]) for own in report["checks"] if own["verdict"] == "failed"
    ]
    return Row(what, f"failed: {', '.join(failed) or 'nothing'}", f"exit code {code}, {seconds:.0f} s")


def run():
    if not can_shape():
        return
    for name, launcher in (("alone", ()), ("under torchrun", TORCHRUN)):
        yield row(f"Rank 1 at half speed, {name}", doctor(launcher, meddle=half_speed))
        yield row(f"Rank 1 frozen, {name}", doctor(launcher, meddle=freeze))
    shape = "tc qdisc add dev lo root tbf rate 2gbit burst 256kb latency 200ms"
    yield row("A loopback of 1 Gb/s", doctor(shape=shape))
    healthy = [doctor() for _ in range(TRIALS)]
    warned = [own["name"] for report, *_ in healthy for own in report["checks"] if own["verdict"] == "warning"]
    took = (
        f"median {statistics.median(seconds for *_, seconds in healthy):.0f} s; warnings: {', '.join(warned) or 'none'}"
    )
    yield Row(
        "A healthy machine passes", f"{sum(code == 0 for _, code, _ in healthy)} of {TRIALS}", took, "", "10 of 10"
    )
