"""What training over epochs has learnt, and when."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from dplab.timeline.metadata import RunMetadata
from dplab.timeline.timeline import Timeline
lazy from dplab.view.cells import mime_bundle
lazy from dplab.view.charts.training import loss_curves


class Progress(NamedTuple):
    """After a step. Seconds leave evaluation out."""

    step: int
    samples: int
    seconds: float
    loss: float
    lr_factor: float
    local_norm2: float  # the squared norm of one rank's gradient, as a mean over ranks
    mean_norm2: float  # that of the averaged gradient
    effective_batch: float  # the batch whose gradient is as noisy; less than the samples if micro-batches are unequal


@dataclass(repr=False)
class Training:
    """As a cell's value it shows its loss curves."""

    facts: RunMetadata
    batch_size: int  # of a whole step, on all ranks
    dataset_size: int
    progress: list[Progress] = field(default_factory=list)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # by the number of steps done
    order: dict[tuple[int, int], list[int]] = field(default_factory=dict)  # by epoch and rank
    timeline: Timeline | None = None
    """Of its last steps."""

    @property
    def label(self) -> str:
        settings = self.facts.settings
        extras = [f"{settings.lr_scaling} scaling"] * bool(settings.lr_scaling) + ["warm-up"] * bool(
            settings.lr_warmup_steps
        )
        return ", ".join([f"{self.facts.workload}: batch {self.batch_size:,}", *extras])

    @property
    def curve(self) -> pd.DataFrame:
        """One row for each step."""
        return pd.DataFrame(self.progress, columns=list(Progress._fields))

    @property
    def evaluations(self) -> pd.DataFrame:
        """The held-out metrics after each epoch."""
        done = [(self.progress[step - 1], own) for step, own in self.scores.items() if step <= len(self.progress)]
        return pd.DataFrame([{"step": at.step, "samples": at.samples, "seconds": at.seconds} | own for at, own in done])

    @property
    def final(self) -> dict[str, float]:
        """The last held-out metrics."""
        if not self.scores:
            raise ValueError("Nothing was evaluated; give the Workload a test_data.")
        return self.scores[max(self.scores)]

    def noise_scale(self, steps: slice = slice(None)) -> float:
        """The batch at which a gradient's noise equals its signal (McCandlish et al. 2018), over these steps.

        It gives the critical batch size to an order of magnitude. It is infinite if no signal shows.
        """
        rows = [(own.local_norm2, own.mean_norm2, own.effective_batch) for own in self.progress[steps]]
        if not rows or not np.isfinite(rows).all():
            raise ValueError(
                "The noise scale needs finite gradient norms from two or more ranks, each with its own data; "
                "fit with plain 'ddp', without fp16 autocast, at a learning rate that does not diverge."
            )
        local, averaged, whole = np.array(rows).T
        own = whole / self.facts.hardware.world_size
        # Each step is judged at its own batch, since an epoch's last is short. A short one is also less certain.
        noises = (local - averaged) / (1 / own - 1 / whole)
        noise = np.average(noises, weights=whole)
        # An epoch draws without replacement, so a batch is nearer the dataset's gradient than the formula expects.
        signal = np.average(averaged - noises / whole, weights=whole) + noise / self.dataset_size
        return float(max(noise, 0.0) / signal) if signal > 0 else float("inf")

    def __repr__(self) -> str:
        scores = "".join(
            f", held-out {name} {value:.4g}" for name, value in (self.final if self.scores else {}).items()
        )
        return f"{self.label}: {len(self.progress):,} steps{scores}\n{self.facts.source}"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return mime_bundle(loss_curves(self), self)
