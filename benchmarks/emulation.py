"""The emulated link against one that Linux shapes."""

import dplab
from benchmarks.harness import Row, bare_step_ms, can_shape, compared, on_shaped_link

CASES = [(workload, cap) for workload in ("gpt", "resnet18") for cap in (None, 1)]
ROUNDS = 3
STEPS = 5


def shaped_steps():
    with dplab.Lab(2, "cpu") as lab:
        return [bare_step_ms(lab, workload, STEPS, bucket_cap_mb=cap) for workload, cap in CASES]


def run():
    if not can_shape():
        yield Row("Emulated link", "skipped: needs unshare, tc and user namespaces")
        return
    with dplab.Lab(2, "cpu") as lab:
        for gbps in (1.5, 3):
            link, ours, theirs = dplab.Link(gbps=gbps, latency_us=50), [], []
            for _ in range(ROUNDS):
                theirs.append(on_shaped_link(gbps, shaped_steps))
                ours.append(
                    [lab.run(w, steps=STEPS, bucket_cap_mb=cap, link=link).medians["step_ms"] for w, cap in CASES]
                )
            for (workload, cap), own, shaped in zip(
                CASES, zip(*ours, strict=True), zip(*theirs, strict=True), strict=True
            ):
                what = f"Step on an emulated {link}, {workload}, cap {cap or 'default'}"
                yield compared(what, own, "bare DDP on the shaped link", shaped, "0.95 to 1.05")
