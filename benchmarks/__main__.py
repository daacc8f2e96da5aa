"""python -m benchmarks [subject ...]"""

import contextlib
import importlib
import os
import sys

import torch

SUBJECTS = (
    "overhead",
    "recording",
    "slider",
    "opening",
    "emulation",
    "prediction",
    "published",
    "estimates",
    "schedules",
    "tuning",
    "embeddings",
    "doctor",
    "diagnosis",
    "compare",
    "strategies",
    "loading",
    "surface",
    "accidents",
    "soak",
)

if unknown := set(sys.argv[1:]) - set(SUBJECTS):
    sys.exit(f"Unknown subject {min(unknown)}; choose from: {', '.join(SUBJECTS)}")
gpus = torch.cuda.device_count()
print(
    f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores, {gpus} x", gpus and torch.cuda.get_device_name()
)
print("\n| What | Result | Against | Ratio (95% interval) | Target |\n|---|---|---|---|---|")
for subject in sys.argv[1:] or SUBJECTS:
    with contextlib.redirect_stdout(sys.stderr):  # what the ranks print is not part of the table
        for row in importlib.import_module(f"benchmarks.{subject}").run():
            print("|", " | ".join(row), "|", file=sys.__stdout__, flush=True)
