"""A small case and one ten times as large, each with two recordings of a job and a model to plan for."""

import sys
from pathlib import Path
from typing import NamedTuple

from support import hosts

import dplab

SEQUENCE_LENGTH = 4096
GPU, WITHIN, BETWEEN = "h100-80gb", "nvlink-h100", "infiniband-400g"


class Case(NamedTuple):
    name: str
    folder: Path
    layers: int  # of the recorded job
    steps: int
    gpus: int  # to plan for

    def job(self, recording=None):
        before = (
            [sys.executable, "-m", "dplab", "record", f"--out={self.folder / recording}", "--"] if recording else []
        )
        hosts.torchrun(Path(__file__).with_name("opt_job.py"), str(self.layers), str(self.steps), before=before)

    def load(self, recording="before"):
        return dplab.load(self.folder / recording)

    @property
    def config(self):
        return str(self.folder / "config")


def cases(folder):
    from transformers import Olmo2Config

    # Models of 3 and 32 billion parameters.
    shapes = {
        Case("small", folder / "small", 4, 20, 8): (24, 2560, 10240, 20),
        Case("large", folder / "large", 40, 200, 80): (64, 5120, 24576, 40),
    }
    for case, (layers, width, ffn, heads) in shapes.items():
        Olmo2Config(
            vocab_size=100352,
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=ffn,
            num_attention_heads=heads,
        ).save_pretrained(case.config)
        case.job("before")
        case.job("after")
    return list(shapes)
