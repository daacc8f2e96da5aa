"""dplab: see, predict and tune data-parallel training from a notebook."""

# Each name loads on first use, so a training node needs neither Plotly nor Jupyter.
lazy from dplab.config.settings import Settings
lazy from dplab.config.workload import Workload
lazy from dplab.costs.gpus import Gpu
lazy from dplab.costs.link import Link
lazy from dplab.diagnosis.diagnosis import diagnose
lazy from dplab.errors import WorkerError
lazy from dplab.io.loading import load
lazy from dplab.recording.record import record
lazy from dplab.runtime.controller.lab import Lab
lazy from dplab.search.plan import plan
lazy from dplab.simulation.estimate import estimate
lazy from dplab.simulation.scaling import scaling_table
lazy from dplab.simulation.simulator import predict
lazy from dplab.simulation.time_to_target import time_to_target
lazy from dplab.simulation.zero import zero_memory
lazy from dplab.timeline.comparison import Comparison
lazy from dplab.timeline.timeline import Timeline
lazy from dplab.timeline.training import Training
lazy from dplab.training.embeddings.split import split_embeddings
lazy from dplab.view.charts.gantt import gantt
lazy from dplab.view.charts.memory import memory_chart, zero_chart
lazy from dplab.view.charts.scaling import scaling
lazy from dplab.view.charts.style import plotly_template
lazy from dplab.view.charts.training import LiveCurves, loss_curves, sampler_chart, target_chart
lazy from dplab.view.dashboard.dashboard import dashboard
lazy from dplab.view.source import source
lazy from dplab.workloads.optimizers import Lamb, Lars

__all__ = [
    "Comparison",
    "Gpu",
    "Lab",
    "Lamb",
    "Lars",
    "Link",
    "LiveCurves",
    "Settings",
    "Timeline",
    "Training",
    "WorkerError",
    "Workload",
    "dashboard",
    "diagnose",
    "estimate",
    "gantt",
    "load",
    "loss_curves",
    "memory_chart",
    "plan",
    "plotly_template",
    "predict",
    "record",
    "sampler_chart",
    "scaling",
    "scaling_table",
    "source",
    "split_embeddings",
    "target_chart",
    "time_to_target",
    "zero_chart",
    "zero_memory",
]
