"""A long session: does anything grow? And do eight CPU ranks work?"""

import random

import psutil
from support import models

import dplab
from benchmarks.harness import Row

MOVES = 500
STEPS_PER_MOVE = 20


def usage(pids):
    return [(process.memory_info().rss / 2**20, process.num_fds()) for process in map(psutil.Process, pids)]


def run():
    caps = random.Random(0)
    with dplab.Lab() as lab:
        pids = [psutil.Process().pid, *lab.pids]
        board = dplab.dashboard(lab, models.wide(8, 128))
        for move in range(1, MOVES + 1):
            board.slider.value = 10 ** caps.uniform(-2, -0.3)
            board.wait(STEPS_PER_MOVE)
            if move == MOVES // 5:  # by now the window of steps is full
                early = usage(pids)
        late, steps = usage(pids), board.stream.history[-1].step + 1
        board.close()
    for name, (rss, fds), (later_rss, later_fds) in zip(("kernel", "rank 0"), early, late, strict=False):
        what = f"{steps:,} steps, {MOVES} slider moves: {name}, from move {MOVES // 5} to the end"
        yield Row(what, f"{rss:.0f} to {later_rss:.0f} MiB, {fds} to {later_fds} descriptors", target="flat")

    with dplab.Lab(8, "cpu") as lab:
        eight = lab.run("mlp", steps=3)
    yield Row("8 CPU ranks, mlp", f"{eight.medians['step_ms']:.0f} ms a step. {' '.join(eight.facts.notes)}")
