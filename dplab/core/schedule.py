"""The learning rate of a larger batch (Goyal et al. 2017)."""

from dplab.core.settings import Settings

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
