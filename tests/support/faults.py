"""Workloads in which one rank has an accident at a chosen place. The soak benchmark uses them too."""

import ctypes
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn

from support import models

PLACES = ("model factory", "data", "forward", "backward", "optimizer")


def divide_by_zero():
    return 1 / 0


def sleep_for_ever():
    time.sleep(3600)


ACCIDENTS = {
    "raise": divide_by_zero,
    "out of memory": lambda: torch.empty(2**60, dtype=torch.uint8),
    "sys.exit": lambda: exit(4),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "crash": lambda: ctypes.string_at(0),
    "os._exit": lambda: os._exit(3),
    "hang": sleep_for_ever,
    "hang with the GIL": lambda: ctypes.PyDLL(None).pause() and ctypes.PyDLL(None).pause(),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def faulty(accident, place, rank, at_index=4, note_time=None):
    """With the default warm-up, index 4 is step 2. `note_time` is a file for the moment of the accident."""
    now = {"index": None}

    def reach(here):
        if here == place and dist.get_rank() == rank and (here == "model factory" or now["index"] == at_index):
            if note_time and not note_time.exists():  # a stopped rank is woken for its stack, and may come here again
                note_time.write_text(str(time.monotonic()))
            ACCIDENTS[accident]()

    def model():
        reach("model factory")
        net = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), models.layers())
        net[2][2].weight.register_hook(lambda gradient: reach("backward"))
        return net

    def data(rank, index):
        now["index"] = index
        reach("data")
        return models.regression_batch(rank, index)

    def loss(model, batch):
        value = models.mse(model, batch)
        reach("forward")
        return value

    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, lr=0.01)
        sgd.register_step_pre_hook(lambda *_: reach("optimizer"))
        return sgd

    return models.small(model=model, data=data, loss=loss, optimizer=optimizer)
