"""Ranks that all wait for their data."""

from collections.abc import Iterator

import numpy as np

from dplab.diagnosis.evidence import Evidence, Finding


def check(evidence: Evidence) -> Iterator[Finding]:
    # The quickest rank's, so that a straggler does not count twice.
    data_ms = float(np.median(evidence.times["data_ms"].min(1)))
    if evidence.matters(data_ms, 0.15):
        yield Finding(
            "slow_data",
            "Data loading is slow",
            f"Every rank spends {evidence.share(data_ms)} before forward, in the loader or the loop's own code.",
            data_ms,
            "load ahead in DataLoader workers (num_workers, pin_memory), or prepare the data beforehand.",
        )
