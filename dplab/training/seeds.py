"""Seeding Python's, NumPy's and torch's generators together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    _seed_host(seed)
    torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The host's generators, which are then put back."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        _seed_host(seed)
        yield
    random.setstate(python)
    np.random.set_state(numpy)
