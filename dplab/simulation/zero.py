"""Model state on each rank under ZeRO (Rajbhandari et al. 2020), for any size."""

import pandas as pd

from dplab import checks

# Bytes for each parameter under Adam: weights, gradients, optimizer state. Mixed precision keeps fp32 masters.
PRECISIONS = {"mixed": (2, 2, 12), "fp32": (4, 4, 8), "bf16": (2, 2, 4)}
STAGES = ("unsharded", "ZeRO-1", "ZeRO-2", "ZeRO-3")


def zero_memory(parameters: float, world_size: int, precision: str = "mixed") -> pd.DataFrame:
    """GB (10^9 bytes) for each stage. Activations and buffers for communication come on top."""
    billions = checks.amount("parameters", parameters, "parameters") / 1e9
    ranks = checks.whole_number("world_size", world_size, least=1)
    sizes = PRECISIONS[checks.one_of("precision", precision, PRECISIONS)]
    rows = [
        [
            billions * size / (ranks if stage >= sharded_from else 1)
            for size, sharded_from in zip(sizes, (3, 2, 1), strict=True)
        ]
        for stage in range(len(STAGES))
    ]
    table = pd.DataFrame(rows, list(STAGES), ["parameters", "gradients", "optimizer"])
    return table.assign(total=table.sum(axis=1))
