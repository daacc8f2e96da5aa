"""Seeded random faults, one after another, on one Lab."""

import _thread
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
from support import models
from support.faults import ACCIDENTS, PLACES, faulty
from support.processes import alive

import dplab
from benchmarks.harness import Row

FAULTS = 200
TIMEOUT_S = 0.7
HANGS = ("hang", "hang with the GIL", "stop")


def seconds(what, times, target):
    return Row(what, f"median {statistics.median(times):.2f} s, worst {max(times):.2f} s", target=target)


def run():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    choices = random.Random(2026)
    wrong, orphans, raised_s, hung_s, interrupted_s = [], 0, [], [], []
    with tempfile.TemporaryDirectory() as folder, dplab.Lab(2) as lab:
        moment = Path(folder, "moment")
        for _ in range(FAULTS):
            accident, place = choices.choice(list(ACCIDENTS)), choices.choice(PLACES)
            rank, link = choices.randrange(2), choices.choice([None, dplab.Link(gbps=1)])
            assert lab.run(models.small(), steps=1).losses
            before = lab.pids
            moment.unlink(missing_ok=True)
            try:
                workload = faulty(accident, place, rank, choices.randrange(6), moment)
                lab.run(workload, bucket_cap_mb=choices.choice([None, 0]), link=link, timeout_s=TIMEOUT_S)
                wrong.append(f"{accident} in {place}: no error")
            except dplab.WorkerError as error:
                (hung_s if accident in HANGS else raised_s).append(time.monotonic() - float(moment.read_text()))
                if error.rank != rank or place not in str(error).splitlines()[0]:
                    wrong.append(f"{accident} in {place} on rank {rank}: {str(error).splitlines()[0]}")
            orphans += len(alive(before))

        for workload in ("mlp", "resnet50", faulty("hang", "backward", 1)) * 2:
            lab.run(models.small(), steps=1)
            threading.Timer(2, _thread.interrupt_main).start()
            start = time.monotonic()
            try:
                lab.run(workload, steps=10**6)
            except KeyboardInterrupt:
                interrupted_s.append(time.monotonic() - start - 2)
    orphans += len(alive(child.pid for child in psutil.Process().children(recursive=True)))
    yield Row(f"{FAULTS} random faults", f"{len(wrong)} wrongly blamed, {orphans} orphans {wrong or ''}", target="0, 0")
    yield seconds("From an exception or death to `WorkerError`", raised_s, "2 s")
    yield seconds("From `timeout_s` running out to `WorkerError`", [s - TIMEOUT_S for s in hung_s], "")
    yield seconds("From an interrupt to control", interrupted_s, "1 s")
