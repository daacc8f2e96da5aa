"""Interleaving, ratios, and a kernel-shaped link."""

import dataclasses
import itertools
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from support import bare

import dplab
from dplab import workloads
from dplab.timeline.significance import paired_gain
from dplab.units import format_ms

WARMUP = {"cpu": 2, "cuda": 11}  # on a GPU, DDP's logger synchronises in the first ten steps


class Row(NamedTuple):
    what: str
    result: str
    against: str = ""
    ratio: str = ""
    target: str = ""


def interleaved(arms, rounds):
    """`arms` maps a name to a function that returns one measurement. Each round runs all, in a new order."""
    results, shuffler = {name: [] for name in arms}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(arms), len(arms)):
            results[name].append(arms[name]())
    return results


def timed(function, *arguments, **options):
    def arm():
        start = time.perf_counter()
        function(*arguments, **options)
        return (time.perf_counter() - start) * 1e3

    return arm


def compared(what, ours, name, theirs, target=""):
    """Ours over theirs, paired by round."""
    ratio, high, low = (1 - share for share in paired_gain(theirs, ours))
    digits = 3 if 0.9 < ratio < 1.1 or ratio < 0.1 else 2
    spread = f"{ratio:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
    return Row(
        what, format_ms(statistics.median(ours)), f"{name}: {format_ms(statistics.median(theirs))}", spread, target
    )


def versus(what, ours, name, theirs, rounds, target=""):
    times = interleaved({"ours": ours, "theirs": theirs}, rounds)
    return compared(what, times["ours"], name, times["theirs"], target)


def timing_lab():
    """Ranks that share a GPU would mostly time their turns on it."""
    return dplab.Lab(1 if torch.cuda.device_count() == 1 else None)


def built_in(name, device):
    """Its model is built on the device, as in the lab."""
    workload = workloads.create(name, device.type)

    def model():
        with device:
            return workload.model()

    return dataclasses.replace(workload, model=model)


def bare_step_ms(lab, workload, steps=10, **options):
    """Stock DDP on the lab's own processes: per step the mean over ranks, then their median."""

    def measure(rank, device):
        own = built_in(workload, device) if isinstance(workload, str) else workload
        _, step, _ = bare.trainer(own, rank, device, **options)
        cuda = device.type == "cuda"
        for _ in range(WARMUP[device.type]):
            step()

        def mark():
            return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if cuda else time.perf_counter()

        marks = [mark(), *((step(), mark())[1] for _ in range(steps))]
        if cuda:
            torch.cuda.synchronize()
        return [a.elapsed_time(b) if cuda else (b - a) * 1e3 for a, b in itertools.pairwise(marks)]

    return statistics.median([statistics.mean(step) for step in zip(*lab.call(measure), strict=True)])


def can_shape():
    return subprocess.run(["unshare", "-rn", "tc", "-V"], capture_output=True).returncode == 0


def on_shaped_link(gbps, function, *arguments):
    """Call it in a network namespace whose loopback Linux holds to `gbps` for each of two ranks."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "call")
        exchange.write_bytes(pickle.dumps((function, arguments)))
        shape = f"ip link set lo up && tc qdisc add dev lo root tbf rate {2 * gbps}gbit burst 256kb latency 200ms"
        script = [sys.executable, "-m", __name__, exchange]
        subprocess.run(["unshare", "-rn", "sh", "-c", f'{shape} && exec "$@"', "sh", *script], check=True)
        return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    function, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(function(*arguments)))
