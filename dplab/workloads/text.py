"""A small GPT on real text: the Python language reference that comes with Python, byte by byte."""

from pydoc_data.topics import topics

import torch
from torch.utils.data import TensorDataset

from dplab.config.workload import Workload
from dplab.workloads import synthetic
from dplab.workloads.gpt import GPT, Size

_SIZE = Size(layers=2, width=128, vocabulary=256, context=64)
_HELD_OUT = 0.05


def create(name: str, gpu: bool) -> Workload:
    # Topics quote one another, and a paragraph that came twice could be in both parts.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    text = torch.frombuffer(bytearray("\n\n".join(paragraphs).encode()), dtype=torch.uint8).long()
    windows = text.unfold(0, _SIZE.context + 1, _SIZE.context)
    parts = windows.tensor_split([round(len(windows) * (1 - _HELD_OUT))])
    train, test = (TensorDataset(own[:, :-1], own[:, 1:]) for own in parts)
    return Workload(
        model=lambda: GPT(_SIZE),
        data=train,
        loss=synthetic.cross_entropy,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=2e-3, fused=True),
        batch_size=8,
        test_data=test,
        name=name,
    )
