"""How long a target loss would take on more ranks: fewer steps by the noise scale, each as the simulator says."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from dplab import checks
from dplab.costs.link import Link
from dplab.simulation.scaling import WORLD_SIZES, scaling_table
from dplab.timeline.timeline import Timeline
from dplab.timeline.training import Training

UNCERTAINTY = 3  # the noise scale is trusted to within this factor
_SMOOTHING_STEPS = 10


def time_to_target(
    training: Training,
    loss: float,
    link: Link | str,
    world_sizes: Iterable[int] = WORLD_SIZES,
    run: Timeline | None = None,
) -> pd.DataFrame:
    """Predicted steps and seconds until the training loss is `loss`, if each rank keeps its batch.

    A batch B needs steps in proportion to 1 + noise scale / B, at its own best learning rate.
    `run` gives a rank's speed and batch, by default those of the training itself.
    """
    checks.amount("loss", loss, "loss units")
    smooth = training.curve["loss"].rolling(_SMOOTHING_STEPS, center=True, min_periods=1).mean()
    if not len(reached := np.flatnonzero(smooth <= loss)):
        raise ValueError(f"The training never reached loss={loss}; its best was {smooth.min():.3g}. Train longer.")
    steps = int(reached[0]) + 1
    noise = training.noise_scale(slice(steps))
    if not np.isfinite(noise):
        raise ValueError(f"The {steps} steps up to loss={loss} show no signal above the noise; pass a lower loss.")
    timeline = run or training.timeline
    assert timeline
    table = scaling_table(timeline, [link], world_sizes)
    # A trace does not count its samples; it is taken to have the training's batch.
    own_batch = (
        int(np.median(timeline.tables.steps["samples"])) or training.batch_size // training.facts.hardware.world_size
    )
    batch = table["world_size"] * own_batch

    def needed(scale: float) -> pd.Series[float]:
        return steps * (1 + scale / batch) / (1 + scale / training.batch_size)

    seconds = pd.concat(
        [needed(noise * factor) * table["step_ms"] / 1e3 for factor in (1, 1 / UNCERTAINTY, UNCERTAINTY)], axis=1
    )
    return table[["link", "world_size", "step_ms", "source"]].assign(
        batch_size=batch,
        noise_scale=noise,
        steps=needed(noise),
        seconds=seconds.iloc[:, 0],
        seconds_low=seconds.min(axis=1),
        seconds_high=seconds.max(axis=1),
    )
