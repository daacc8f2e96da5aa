"""Opening traces and long recordings. Each load runs in a process of its own, for the sake of its peak memory."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from support.timelines import one_rank

import dplab
from benchmarks.harness import Row, compared, interleaved, timed
from dplab.io import runfile

_MEASURE = """
import json, logging, re, resource, sys, time
logging.disable(logging.WARNING)
{imports}
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before, start = peak(), time.perf_counter()
{job}
ms, children = (time.perf_counter() - start) * 1e3, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(json.dumps([ms, max(peak(), children) - before]))
"""
OURS = _MEASURE.format(
    imports="import dplab.io.traces.assembly, pandas; dplab.load", job="dplab.load(sys.argv[1]).summary()"
)
HTA = _MEASURE.format(
    imports="from hta.trace_analysis import TraceAnalysis",
    job="TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False)",
)
TRACES = ("ddp_resnet50_2xA100", "dlrm_8xV100_all_ranks", "recsys_8xA100", "many_allreduce_2xV100")


def measured(script, path):
    """ms, and the MiB that the load added."""
    return json.loads(
        subprocess.check_output([sys.executable, "-c", script, path], stderr=subprocess.DEVNULL).splitlines()[-1]
    )


def repeated_trace(original, copies, path):
    """The same steps over and over, each copy later than the last."""
    trace = json.loads(gzip.decompress(original.read_bytes()))
    events = [event for event in trace.pop("traceEvents") if "ts" in event and event.get("cat") != "Trace"]
    length = max(event["ts"] for event in events) - min(event["ts"] for event in events) + 1e5
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [')
        for copy in range(copies):
            file.write("," * bool(copy) + json.dumps(events)[1:-1])
            for event in events:
                event["ts"] += length
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 10**7
                if event["name"].startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{int(event['name'].partition('#')[2]) + 100}"
        file.write("]}")


def write_recording(folder, steps):
    """Synthetic: one simulated step of 8 ranks and 50 buckets, repeated, a frame for each as `record` writes them."""
    one = dplab.predict(one_rank([2**20] * 50), world_size=8, link="ethernet-10g", bucket_cap_mb=1)
    facts = msgspec.structs.replace(one.facts, origin="measured", workload="synthetic", assumptions=())
    folder.mkdir()
    for rank in range(8):
        tables = [table[table["rank"] == rank] for table in (one.tables.steps, one.tables.spans)]
        with (folder / f"0.rank{rank}.dplab").open("wb") as file:
            file.write(runfile.PREAMBLE + runfile.encode(runfile.About(facts, rank)))
            for step in range(steps):
                file.write(
                    runfile.encode(runfile.Rows(*(t.tobytes() for t in tables), () if step else one.tables.names))
                )
                for table in tables:
                    table["step"] += 1
                    table["start_ms"] += one.step_ms[0]
                    table["end_ms"] += one.step_ms[0]
            file.write(runfile.encode(runfile.End()))


def size_and_growth(what, paths):
    (small_ms, small_mib), (ms, mib) = (measured(OURS, path) for path in paths)
    growth = f"{ms / small_ms:.1f} in time, {mib / small_mib:.1f} in memory"
    return Row(
        what,
        f"{ms / 1e3:.1f} s, {mib:,.0f} MiB",
        f"a quarter of it: {small_ms / 1e3:.1f} s, {small_mib:,.0f} MiB",
        growth,
        "4",
    )


def run():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if samples := os.environ.get("DPLAB_SAMPLES"):
            for trace in TRACES:
                path = Path(samples, "traces", trace)
                results = interleaved({script: lambda s=script, p=path: measured(s, p) for script in (OURS, HTA)}, 4)
                (ours_ms, ours_mib), (hta_ms, hta_mib) = (np.array(results[script]).T for script in (OURS, HTA))
                row = compared(f"Load and summary, {trace}", ours_ms, "HTA", hta_ms, "0.25")
                yield row._replace(
                    result=f"{row.result}, {ours_mib[0]:.0f} MiB", against=f"{row.against}, {hta_mib[0]:.0f} MiB"
                )
            for copies in (6, 24):
                repeated_trace(next(Path(samples, "traces", TRACES[-1]).iterdir()), copies, folder / f"{copies}.json")
            gigabytes = (folder / "24.json").stat().st_size / 1e9
            yield size_and_growth(
                f"Load and summary, a trace of {gigabytes:.2f} GB", (folder / "6.json", folder / "24.json")
            )
        else:
            yield Row("Loading traces", "skipped: DPLAB_SAMPLES is not set")

        for steps in (20, 2500, 10_000):
            write_recording(folder / str(steps), steps)
        yield size_and_growth(
            "Load and summary, 10,000 steps x 8 ranks x 50 buckets", (folder / "2500", folder / "10000")
        )
        boards = {steps: dplab.dashboard(dplab.load(folder / str(steps))) for steps in (20, 10_000)}

        def scrub(board):
            renderer = board.renderer
            renderer.opened = board.feed.open(5 if renderer.shown.step == 17 else 17, None)
            renderer.wake()
            renderer.catch_up(60)

        for board in boards.values():
            board.wait()
        times = interleaved({steps: timed(scrub, board) for steps, board in boards.items()}, 20)
        yield compared("Showing another step of those 10,000, in the kernel", times[10_000], "of 20", times[20], "1")
        for board in boards.values():
            board.close()
