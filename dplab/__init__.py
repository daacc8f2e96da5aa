"""dplab: see, predict and tune data-parallel training from a notebook."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dplab.analysis.diagnosis import diagnose as diagnose
    from dplab.analysis.zero import zero_memory as zero_memory
    from dplab.control.lab import Lab as Lab
    from dplab.core.comparison import Comparison as Comparison
    from dplab.core.errors import WorkerError as WorkerError
    from dplab.core.link import Link as Link
    from dplab.core.settings import Settings as Settings
    from dplab.core.timeline import Timeline as Timeline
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
    from dplab.worker.recorder import record as record

# Names load on first use, so that a training node needs neither Plotly nor Jupyter.
_HOMES = {
    "Comparison": "core.comparison",
    "Lab": "control.lab",
    "Link": "core.link",
    "Settings": "core.settings",
    "Timeline": "core.timeline",
    "WorkerError": "core.errors",
    "Workload": "core.workload",
    "dashboard": "view.board.dashboard",
    "diagnose": "analysis.diagnosis",
    "estimate": "simulate.estimate",
    "gantt": "view.gantt",
    "load": "importers.loading",
    "memory_chart": "view.memory_charts",
    "predict": "simulate.simulator",
    "record": "worker.recorder",
    "scaling": "view.scaling",
    "scaling_table": "simulate.scaling",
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
