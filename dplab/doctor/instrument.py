"""Holding dplab itself to bare DDP and to torch.profiler, on this hardware. All ranks call these together."""

import itertools
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from dplab.config.settings import Settings
from dplab.config.workload import Workload
from dplab.costs.link import Link
from dplab.doctor.report import Check
from dplab.doctor.speeds import from_all, seconds
from dplab.io.loading import load
from dplab.recording.record import record
from dplab.runtime.controller.collector import Collector
from dplab.runtime.protocol import Train
from dplab.runtime.worker.calibration import clock_offsets_s
from dplab.runtime.worker.rank_context import RankContext
from dplab.runtime.worker.trainer import Trainer
from dplab.simulation.simulator import predict
from dplab.timeline.metadata import Hardware
from dplab.timeline.timeline import Timeline
from dplab.tracing import torch_private
from dplab.training.batches import to_device
from dplab.training.job import Job
from dplab.workloads import synthetic
from dplab.workloads.gpt import GPT, Size

_WIDTHS = {"cpu": (192, 128, 64), "cuda": (768, 512, 256, 128)}
_LAYERS, _CONTEXT, _MOST_BATCH = 4, 64, 128
_STEP_S, _TRANSFER_MS = 0.03, 30.0
_STEPS = _BUCKETS = 6
_GLOO_WAKING_MS = 1.0
_ROUNDS, _MOST_ROUNDS = 3, 9
_SAME_WEIGHTS = 1e-5
_SPANS_LIMIT, _COST_LIMIT, _PREDICTION_LIMIT = 0.05, 0.05, 0.10  # of the step
_REPORT = "please report it, with this output. Until then, "


def _bytes(width: int) -> int:
    return 4 * (12 * _LAYERS + 4) * width**2


class SelfCheck:
    """On a small GPT, sized so that its step and its all-reduces are short on any machine."""

    def __init__(self, context: RankContext, hardware: Hardware, link: Link | None, fp32_tflops: float) -> None:
        self._context, self._hardware, self._link, self._device = context, hardware, link, context.device
        widths, ranks = _WIDTHS[hardware.device], hardware.world_size
        width = next((w for w in widths if not link or link.all_reduce_ms(_bytes(w), ranks) < _TRANSFER_MS), widths[-1])
        batch = min(math.ceil(_STEP_S * fp32_tflops * 1e12 / (1.5 * _bytes(width) * _CONTEXT) / 2), _MOST_BATCH)
        size, self._whole_mb = Size(_LAYERS, width, 4 * width, _CONTEXT), _bytes(width) / 2**20

        def data(rank: int, index: int) -> tuple[torch.Tensor, ...]:
            return synthetic.skewed_labels(rank, index, (2, batch, _CONTEXT), size.vocabulary).unbind()

        def model() -> GPT:
            with self._device:
                return GPT(size)

        self._workload = Workload(model, data, synthetic.cross_entropy, partial(torch.optim.SGD, lr=0.05))
        self._cap_mb, self._offsets_s = self._whole_mb / _BUCKETS, clock_offsets_s(context.device)

    def _bare(self) -> tuple[torch.nn.Module, Callable[[], None]]:
        """The model, and a function that takes one step."""
        torch.manual_seed(0)
        workload, indices, rank = self._workload, itertools.count(), torch.distributed.get_rank()
        model = DistributedDataParallel(workload.model(), bucket_cap_mb=self._cap_mb)
        torch_private.stop_logger_synchronising(model)
        assert workload.optimizer
        optimizer = workload.optimizer(model.parameters())

        def step() -> None:
            workload.loss(model, to_device(workload.data(rank, next(indices)), self._device)).backward()
            optimizer.step()
            optimizer.zero_grad()

        return model.module, step

    def _in_lab(self, untraced_steps: int, **changes: object) -> tuple[torch.nn.Module, Timeline]:
        settings = Settings(steps=_STEPS, bucket_cap_mb=self._cap_mb).changed(**changes)
        job, messages = Job(self._workload, settings, self._device), list[object]()
        Trainer(self._context, job, Train(settings, untraced_steps=untraced_steps), messages.append).run()
        job.release_strategy()
        collector = Collector(job.description.facts(self._hardware, settings, calibration=self._link, has_loss=True))
        for rank, own in enumerate(from_all(messages)):
            for message in own:
                collector.take(rank, message)
        run = collector.timeline()
        assert run
        steps, spans = run.tables.steps.copy(), run.tables.spans.copy()
        for table, column in itertools.product((steps, spans), ("start_ms", "end_ms")):
            table[column] -= 1e3 * np.array(self._offsets_s)[table["rank"]]
        return job.module, Timeline(run.facts, replace(run.tables, steps=steps, spans=spans))

    def weights(self) -> list[Check]:
        bare, step = self._bare()
        for _ in range(4):
            step()
        differences = []
        for split in (False, True):
            pairs = zip(
                bare.parameters(), self._in_lab(0, steps=2, split_embeddings=split)[0].parameters(), strict=True
            )
            own = torch.stack([(one - other).detach().abs().max() for one, other in pairs]).max().nan_to_num(math.inf)
            differences.append(max(from_all(own.item())))
        text = "After 4 traced steps they differ from bare DDP's by {:.0e}, and under split_embeddings by {:.0e}."
        if max(differences) <= _SAME_WEIGHTS:
            return [Check("weights", "passed", text.format(*differences).replace("0e+00", "0"))]
        return [Check("weights", "failed", text.format(*differences), f"{_REPORT}do not train under dplab here.")]

    def spans(self) -> list[Check]:
        """Each rank reads its own two files, so hosts need no common folder."""
        _, step = self._bare()
        seconds(step, self._device, 3)
        with tempfile.TemporaryDirectory() as folder:
            with torch.profiler.profile() as profile, record(folder=Path(folder, "recording")):
                seconds(step, self._device, 9)
            profile.export_chrome_trace(trace := f"{folder}/trace.json")
            recorded, profiled = _lengths(load(Path(folder, "recording"))), _lengths(load(trace))
        compared = recorded.keys() & profiled.keys()
        # A span begins at the launch, and the profiler's only once gloo's thread has a core.
        slack = {"all_reduce": _GLOO_WAKING_MS * _BUCKETS * (self._hardware.backend == "gloo")}
        error, kind = max(
            from_all(
                max(
                    ((abs(recorded[own] - profiled[own]) - slack.get(own, 0)) / profiled["step"], own)
                    for own in compared
                )
            )
        )
        text = f"{', '.join(sorted(compared))}: at most {error:.1%} of a step from torch.profiler's, in {kind}."
        text += f" gloo's all-reduces are allowed {_GLOO_WAKING_MS:g} ms each besides." * any(slack.values())
        return [_graded("spans", error, _SPANS_LIMIT, text, "take the phases' lengths from the profiler.")]

    def cost(self) -> list[Check]:
        _, step = self._bare()
        seconds(step, self._device, 3)

        def ratios() -> tuple[float, float]:
            bare_ms = median(from_all(median(seconds(step, self._device, 3) * 1e3 for _ in range(3))))
            run = self._in_lab(_STEPS, steps=3)[1]
            return run.medians["step_ms"] / bare_ms - 1, float(np.median(run.step_ms)) / bare_ms - 1

        (reported, traced), noise = _medians(ratios, _COST_LIMIT)
        text = f"Against bare DDP, the reported step is {reported:+.1%} (±{noise:.1%}), and a traced one {traced:+.1%}."
        return [_graded("tracing_cost", abs(reported) - noise, _COST_LIMIT, text, "trust only larger differences.")]

    def prediction(self) -> list[Check]:
        caps = self._whole_mb / 24, 2 * self._whole_mb

        def errors() -> tuple[float, ...]:
            source = self._in_lab(_STEPS)[1]
            measured = (self._in_lab(_STEPS, steps=1, bucket_cap_mb=cap)[1].medians["step_ms"] for cap in caps)
            predicted = (predict(source, bucket_cap_mb=cap).medians["step_ms"] for cap in caps)
            return tuple(one / other - 1 for one, other in zip(predicted, measured, strict=True))

        (small, whole), noise = _medians(errors, _PREDICTION_LIMIT, judged=2)
        text = f"The predicted step is {small:+.1%} off with small buckets, and {whole:+.1%} with one (±{noise:.1%})."
        error = max(abs(small), abs(whole)) - noise
        return [_graded("prediction", error, _PREDICTION_LIMIT, text, "confirm a prediction by lab.run or lab.tune.")]


def _lengths(run: Timeline) -> dict[str, float]:
    """In the median step. Not the exposed time: a trace counts the gaps between kernels, which events cannot see."""
    spans = run.spans[run.spans["kind"].isin(("forward", "backward", "all_reduce"))]
    totals = (spans["end_ms"] - spans["start_ms"]).groupby([spans["kind"], spans["step"]]).sum()
    return {"step": float(np.median(run.step_ms))} | {str(k): v for k, v in totals.groupby("kind").median().items()}


def _medians(measure: Callable[[], tuple[float, ...]], limit: float, judged: int = 1) -> tuple[list[float], float]:
    """And the standard error of the `judged` first. It takes more rounds while one of those is beyond the limit."""
    rounds: list[tuple[float, ...]] = []
    while len(rounds) < _ROUNDS or (len(rounds) < _MOST_ROUNDS and np.abs(np.median(rounds, 0)[:judged]).max() > limit):
        rounds.append(from_all(measure())[0])
    return np.median(rounds, 0).tolist(), float(np.std(rounds, 0, ddof=1)[:judged].max()) / math.sqrt(len(rounds))


def _graded(name: str, error: float, limit: float, text: str, meanwhile: str) -> Check:
    if error <= limit:
        return Check(name, "passed", text)
    return Check(
        name, "warning", text, f"run it again on an idle machine. If it stays above {limit:.0%}, {_REPORT}{meanwhile}"
    )
