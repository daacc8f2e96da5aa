"""dplab: see, predict and tune data-parallel training from a notebook."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dplab.analysis.diagnosis import diagnose as diagnose
    from dplab.analysis.time_to_target import time_to_target as time_to_target
    from dplab.analysis.zero import zero_memory as zero_memory
    from dplab.control.lab import Lab as Lab
    from dplab.core.comparison import Comparison as Comparison
    from dplab.core.errors import WorkerError as WorkerError
    from dplab.core.link import Link as Link
    from dplab.core.settings import Settings as Settings
    from dplab.core.timeline import Timeline as Timeline
    from dplab.core.training import Training as Training
    from dplab.core.workload import Workload as Workload
    from dplab.importers.loading import load as load
    from dplab.simulate.estimate import estimate as estimate
    from dplab.simulate.scaling import scaling_table as scaling_table
    from dplab.simulate.simulator import predict as predict
    from dplab.view.board.dashboard import dashboard as dashboard
    from dplab.view.gantt import gantt as gantt
    from dplab.view.memory_charts import memory_chart as memory_chart
    from dplab.view.memory_charts import zero_chart as zero_chart
    from dplab.view.scaling import scaling as scaling
    from dplab.view.source import source as source
    from dplab.view.training_charts import LiveCurves as LiveCurves
    from dplab.view.training_charts import loss_curves as loss_curves
    from dplab.view.training_charts import sampler_chart as sampler_chart
    from dplab.view.training_charts import target_chart as target_chart
    from dplab.worker.recorder import record as record
    from dplab.workloads.optimizers import Lamb as Lamb
    from dplab.workloads.optimizers import Lars as Lars

# Names load on first use, so that a training node needs neither Plotly nor Jupyter.
_HOMES = {
    "Comparison": "core.comparison",
    "Lab": "control.lab",
    "Lamb": "workloads.optimizers",
    "Lars": "workloads.optimizers",
    "Link": "core.link",
    "LiveCurves": "view.training_charts",
    "Settings": "core.settings",
    "Timeline": "core.timeline",
    "Training": "core.training",
    "WorkerError": "core.errors",
    "Workload": "core.workload",
    "dashboard": "view.board.dashboard",
    "diagnose": "analysis.diagnosis",
    "estimate": "simulate.estimate",
    "gantt": "view.gantt",
    "load": "importers.loading",
    "loss_curves": "view.training_charts",
    "memory_chart": "view.memory_charts",
    "predict": "simulate.simulator",
    "record": "worker.recorder",
    "sampler_chart": "view.training_charts",
    "scaling": "view.scaling",
    "scaling_table": "simulate.scaling",
    "source": "view.source",
    "target_chart": "view.training_charts",
    "time_to_target": "analysis.time_to_target",
    "zero_chart": "view.memory_charts",
    "zero_memory": "analysis.zero",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dplab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dplab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
