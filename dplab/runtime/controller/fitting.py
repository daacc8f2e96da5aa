"""Training over epochs, from the controller's side."""

import math
from collections.abc import Callable
from statistics import fmean, harmonic_mean

from dplab.config.schedule import Epochs, lr_factor
from dplab.config.settings import Settings
from dplab.progress import progress_bar
from dplab.runtime import protocol
from dplab.runtime.controller.supervisor import WorkerLease
from dplab.timeline.training import Progress, Training

_TIMELINE_STEPS = 64


def fit(lease: WorkerLease, settings: Settings, epochs: float, report: Callable[[Training], None]) -> Training:
    """Train the model that was built."""
    model, ranks = lease.supervisor.model, lease.supervisor.hardware.world_size
    assert model
    if not model.dataset:
        raise ValueError(
            "fit counts epochs, so it needs a Dataset with a length, and no sampler of its own; "
            "pass 'digits', 'gpt-text' or a Workload with one."
        )
    size, batch_size = model.dataset
    own_share = math.ceil(size / ranks) if settings.distributed_sampler else size
    schedule = Epochs(own_share, batch_size, settings.accumulate, epochs)
    settings = settings.changed(steps=schedule.steps, warmup=0)
    collector = lease.collector(settings, _TIMELINE_STEPS)
    training = Training(collector.facts, min(batch_size, own_share) * settings.accumulate * ranks, size)

    def on_message(rank: int, message: object) -> None:
        match message:
            case protocol.Scores(steps_done, values):
                training.scores[steps_done] = values
            case protocol.Order(epoch, indices):
                training.order[epoch, rank] = indices
        if not collector.take(rank, message):
            return
        records = collector.steps[-1]
        last = training.progress[-1] if training.progress else Progress(0, 0, 0.0, 0, 0, 0, 0, 0)
        sizes = schedule.batch_sizes(last.step)
        training.progress.append(
            Progress(
                last.step + 1,
                last.samples + sum(own.samples for own in records),
                last.seconds + fmean(own.seconds for own in records),
                fmean(own.loss for own in records),
                lr_factor(settings, last.step, ranks),
                fmean(own.norms[0] for own in records),
                fmean(own.norms[1] for own in records),
                ranks * len(sizes) * harmonic_mean(sizes),
            )
        )
        bar.update()
        report(training)

    try:
        with progress_bar(total=schedule.steps, unit="step", delay=2) as bar:
            lease.ask(protocol.Train(settings, epochs=schedule), settings.timeout_s, on_message)
    finally:
        training.timeline = collector.timeline()
    report(training)
    return training
