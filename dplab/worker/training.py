"""One Train command: wrap the model, run the steps, report them."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist

from dplab.core.messages import Buckets
from dplab.core.settings import Settings
from dplab.worker.emulation import EmulatedLane
from dplab.worker.group import TimedGroup
from dplab.worker.job import Job
from dplab.worker.probe import Probe
from dplab.worker.seat import Seat
from dplab.worker.step import train_step
from dplab.worker.strategies.ddp import TorchDDP

# A mark for every gradient costs too much for every step. The last warm-up step takes them for free.
GRADIENT_SAMPLING = 8


def train(seat: Seat, job: Job, settings: Settings, send: Callable[[object], None]) -> None:
    seat.row.enter("wrapping")
    probe = Probe(seat.clock, seat.lane, seat.row)
    assert dist.group.WORLD is not None
    group = TimedGroup(dist.group.WORLD, probe)
    scaler = torch.GradScaler(job.device.type, enabled=settings.autocast == "fp16")
    strategy = TorchDDP(job.module, group, settings, in_step=job.replicas_agree)
    job.replicas_agree = True
    warmup = settings.warmup_steps

    def report(*, wait: bool = False) -> None:
        for stamps in probe.finished_steps(wait=wait):
            if stamps.step >= 0 or stamps.gradients:
                send(stamps)

    link = settings.link and EmulatedLane(seat, settings.link)
    # A sparse bucket can be read only after a backward has filled it.
    layout_step = settings.settling_steps - 1 + any(parameter.sparse for parameter in job.description.parameters)
    for done in range(warmup + settings.steps):
        if not seat.board.may_start(done):
            break
        step = done - warmup
        if step == 0:
            probe.lane = link or seat.lane  # nobody sees the warm-up, so it need not be slow
            seat.memory.reset()
            probe.restart()
        probe.begin_step(step, provisional=done < settings.settling_steps and settings.rebuilds_buckets)
        sampled = step % GRADIENT_SAMPLING == GRADIENT_SAMPLING - 1 or (step == 0 and not warmup)
        with probe.marking_gradients(job.parameters) if sampled else nullcontext():
            train_step(job, strategy, settings, scaler, probe)
        if done == settings.settling_steps - 1:
            probe.enter("rebuild")
            strategy.settle()
        if done == layout_step:
            # On every rank, so that none starts the next step late.
            send(_layout(job, strategy))
        probe.end_step(seat.memory.read())
        report()
    report(wait=True)
    # A failure skips this, and need not clean up: the kernel replaces all ranks.
    if link:
        link.close()
    strategy.close()


def _layout(job: Job, strategy: TorchDDP) -> Buckets:
    index = {id(parameter): position for position, parameter in enumerate(job.parameters)}
    return Buckets(tuple(tuple(index[id(parameter)] for parameter in bucket) for bucket in strategy.buckets()))
