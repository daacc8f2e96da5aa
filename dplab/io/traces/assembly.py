"""Traces of some or all ranks as one Timeline."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dplab.config.settings import Settings
from dplab.io.traces.events import Events, NotATrace, read_events
from dplab.io.traces.gradients import describe_gradients
from dplab.io.traces.rank import RankTrace
from dplab.timeline.merging import alignment_notes, merge
from dplab.timeline.metadata import Hardware, RunMetadata
from dplab.timeline.tables import RankStep, Tables
from dplab.timeline.timeline import Timeline

_HOW = "torch.profiler.profile(activities=[CPU, CUDA], record_shapes=True)"


def load_traces(paths: Sequence[Path], name: str) -> Timeline:
    steps: defaultdict[int, dict[int, tuple[RankStep, Path]]] = defaultdict(dict)
    overlaps: dict[int, float] = {}
    about: dict[str, Any] = {}
    strangers: dict[Path, NotATrace] = {}
    origin_ns = None
    for path in paths:  # one at a time: only its steps are kept
        try:
            events = read_events(path)
        except NotATrace as error:
            strangers[path] = error
            continue
        rank, world_size = int(events.distributed.get("rank", 0)), int(events.distributed.get("world_size", 0))
        origin_ns = events.base_ns + round(events.extent[0] * 1e3) if origin_ns is None else origin_ns
        trace = RankTrace(events, rank, world_size or 1, (origin_ns - events.base_ns) / 1e3)
        about = about or _facts(events, trace, world_size)
        if world_size and world_size != about["hardware"].world_size:
            raise ValueError(f"{path} is from a job of another size than {paths[0]}; give each job a folder.")
        if (overlap := trace.kernel_overlap()) is not None:
            overlaps[rank] = overlap
        for step in trace.steps:
            if step.step in steps[rank]:
                why = (
                    f"are both of rank {rank}, step {step.step}" if world_size else "do not say which rank they are of"
                )
                raise ValueError(
                    f"{steps[rank][step.step][1]} and {path} {why}; load one of them, or move the other away."
                )
            steps[rank][step.step] = step, path
        del events, trace
    if not steps:
        raise strangers[paths[0]]

    parts = {rank: Tables.of(step for step, _ in own.values()) for rank, own in steps.items()}
    tables, error_ms = merge(parts, {rank: rank for rank in parts})
    if not len(tables.steps):
        raise ValueError(
            f"The traces in {paths[0].parent} have no step in common; profile the same steps on all ranks."
        )
    about["caveats"] = tuple(alignment_notes(error_ms, len(parts), about["hardware"].world_size))
    facts = RunMetadata(
        workload=name, origin="imported", clock_error_ms=error_ms or 0.0, kernel_overlap=overlaps, **about
    )
    return Timeline(facts, tables, set(paths) - strangers.keys())


def _facts(events: Events, trace: RankTrace, world_size: int) -> dict[str, Any]:
    on_gpu = bool(len(events.kernels) or events.nccl_kernels)
    backend = "nccl" if events.host["nccl"] or events.nccl_kernels else "gloo" if events.host["gloo"] else ""
    ranks = world_size or max((own.group_size or 1 for own in trace.traced), default=1)
    hardware = Hardware(ranks, "cuda" if on_gpu else "cpu", backend, events.device_name if on_gpu else "CPU")

    spans = trace.steps[-1].spans
    passes = sum(span.kind == "backward" for span in spans)
    rounds = sum(span.kind == "queued" and span.bucket == 0 for span in spans)
    settings = Settings(accumulate=max(passes, 1), no_sync=rounds <= 1)
    about: dict[str, Any] = {"hardware": hardware, "settings": settings, "knows_each_gradient": False}
    if trace.last_backward:
        about |= describe_gradients(trace.last_backward, settings)

    notes = [trace.note]
    if not world_size and trace.traced:
        notes.append("The trace does not say its rank or world size; start the profiler after init_process_group.")
    if not trace.traced:
        no_kernels = events.host["nccl"] and not on_gpu
        notes.append(
            f"The trace has no kernels; record it with {_HOW}." if no_kernels else "The trace has no collectives."
        )
    elif trace.last_backward and not about["knows_each_gradient"]:
        notes.append(f"The trace does not give each gradient's size, which the slider needs; record it with {_HOW}.")
    return about | {"notes": tuple(filter(None, notes))}
