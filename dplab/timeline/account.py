"""A run's throughput and memory, in a sentence."""

from typing import TYPE_CHECKING

from dplab.costs.gpus import needed_bytes
from dplab.timeline.memory import MemoryOverTime
from dplab.units import format_bytes, format_duration, format_ms, format_number

if TYPE_CHECKING:
    from dplab.timeline.timeline import Timeline


def of_recording(run: Timeline) -> str:
    total_ms, numbers = float(run.wall_ms.sum()) - run.start_up_ms, run.medians
    pauses = {kind: float(run.spent_ms(kind).max(1).sum()) for kind in ("evaluation", "checkpoint")}
    pauses["setup"] = float(run.spent_ms("setup").mean(1).sum()) - run.start_up_ms
    shares = ", ".join(f"{kind} {ms / total_ms:.0%}" for kind, ms in pauses.items() if ms >= 0.005 * total_ms)
    before_ms = run.facts.observed.before_ms + run.start_up_ms
    wall = f"Wall time {format_duration(total_ms)}{f' ({shares})' * bool(shares)}"
    wall += f", after {format_duration(before_ms)} of start-up" * bool(before_ms)
    done = {name: run.tables.steps[name].mean() * run.world_size for name in ("samples", "tokens")}
    parts = [
        f"{format_ms(numbers['mean_step_ms'])} a step",
        *(f"{format_number(own / numbers['mean_step_ms'] * 1e3)} {name}/s" for name, own in done.items() if own),
    ]
    unknown = " Samples are unknown; state batch_size when recording." * (not done["samples"])
    return f"{wall}: {', '.join(parts)}. Peak memory {format_bytes(numbers['peak_bytes'])}.{unknown}"


def of_estimate(run: Timeline, course: MemoryOverTime) -> str:
    numbers, capacity = run.medians, run.facts.hardware.device_bytes
    unit = "tokens" if numbers["tokens_per_s"] > 0 else "samples"
    text = f"{format_number(numbers[f'{unit}_per_s'])} {unit}/s" + f", MFU {numbers['mfu']:.0%}" * bool(capacity)
    needed = needed_bytes(numbers["peak_bytes"])
    verdict = f" With the allocator and the CUDA context that is {format_bytes(needed)}, which "
    verdict += f"{'fits' if needed <= capacity else 'does NOT fit'} in {format_bytes(capacity)}."
    return f"{text}. {course.describe_peak()}{verdict * bool(capacity)}"
