"""Our own reducer against torch's."""

from benchmarks.harness import compared, interleaved, timing_lab


def run():
    with timing_lab() as lab:
        for workload, cap in (("mlp", 1), ("gpt", 1), ("gpt", 25)):

            def arm(strategy, workload=workload, cap=cap):
                return lambda: lab.run(workload, steps=6, strategy=strategy, bucket_cap_mb=cap).medians["step_ms"]

            times = interleaved({strategy: arm(strategy) for strategy in ("bucketed", "ddp")}, 8)
            yield compared(
                f"Step under `bucketed`, {workload}, cap {cap} MiB", times["bucketed"], "`ddp`", times["ddp"], "1.02"
            )
