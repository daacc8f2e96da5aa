"""The schedule of training: its steps and evaluations, and the learning rate of a larger batch (Goyal et al. 2017)."""

import math
from typing import NamedTuple

from dplab.config.settings import Settings

_MOST_EVALUATIONS = 50
_POWERS = {None: 0.0, "sqrt": 0.5, "linear": 1.0}


def lr_factor(settings: Settings, step: int, world_size: int) -> float:
    """What the optimizer's own rate is multiplied by in `step`.

    That rate is taken to suit one micro-batch on one rank. Warm-up rises from it to the scaled rate.
    """
    scaled = (world_size * settings.accumulate) ** _POWERS[settings.lr_scaling]
    if step >= settings.lr_warmup_steps:
        return scaled
    start = 1.0 if scaled > 1 else scaled / (settings.lr_warmup_steps + 1)
    return start + (scaled - start) * step / settings.lr_warmup_steps


class Epochs(NamedTuple):
    """A fit on one rank, counted in micro-batches. A step may span two epochs, and the last step may be short."""

    samples: int  # this rank's, in an epoch
    batch_size: int
    accumulate: int
    epochs: float

    @property
    def batches_in_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    @property
    def batches(self) -> int:
        # Rounded first, since 0.1 * 30 is a little more than 3.
        return max(math.ceil(round(self.epochs * self.batches_in_epoch, 6)), 1)

    @property
    def steps(self) -> int:
        return math.ceil(self.batches / self.accumulate)

    def batch_sizes(self, step: int) -> list[int]:
        """Of that step's micro-batches."""
        batches = range(step * self.accumulate, min((step + 1) * self.accumulate, self.batches))
        return [min(self.batch_size, self.samples - i % self.batches_in_epoch * self.batch_size) for i in batches]

    def evaluates_after(self, step: int) -> bool:
        every = self.batches_in_epoch * math.ceil(self.epochs / _MOST_EVALUATIONS)
        return step == self.steps - 1 or (step + 1) * self.accumulate // every > step * self.accumulate // every
