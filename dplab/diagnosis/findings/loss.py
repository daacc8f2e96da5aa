"""A loss that is no longer a number."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding


def check(evidence: Evidence) -> Iterator[Finding]:
    steps = evidence.whole.tables.steps
    if evidence.whole.has_loss and len(broken := steps[~np.isfinite(steps["loss"])]):
        first, count = broken[0], len(np.unique(broken["step"]))
        when = "Already in" if first["step"] == steps["step"][0] > 0 else "First in"  # earlier steps were not kept
        yield Finding(
            "nan_loss",
            f"The loss is {'NaN' if np.isnan(first['loss']) else 'infinite'}",
            f"{when} step {first['step']} on rank {first['rank']}, and in {count:,} of "
            f"{len(evidence.whole.step_numbers):,} steps in all.",
            0.0,
            "lower the learning rate, clip the gradients, or look for a log(0) or a division by zero.",
            int(first["rank"]),
            spoils_training=True,
        )
