"""The command line, imports included."""

import subprocess
import sys

from support import hosts

from benchmarks.harness import timed, versus
from benchmarks.surface.cases import BETWEEN, GPU, WITHIN


def python(*arguments):
    return timed(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def start_up():
    yield versus("`import dplab`", python("-c", "import dplab"), "bare Python", python("-c", "pass"), 8)
    script = "torchrun, 3 bare steps", timed(hosts.torchrun, "-m", "benchmarks.profiled_job", "gpt", 25)
    first_chart = python("-c", "import dplab; dplab.Lab(2).run('gpt', steps=1)._repr_mimebundle_()")
    yield versus("Cold start to first chart", first_chart, *script, 3, "1.25")
    yield versus("`dplab run gpt --steps 1`", python("-m", "dplab", "run", "gpt", "--steps=1"), *script, 3)


def commands(case):
    before, after = case.folder / "before", case.folder / "after"
    numpy = "`import numpy`", python("-c", "import numpy"), 4
    transformers = "importing the model", python("-c", "from transformers import Olmo2ForCausalLM"), 3
    cluster = f"--gpu={GPU} --world-size={case.gpus} --global-batch-size={4 * case.gpus} --link={WITHIN}+{BETWEEN}"
    features = {
        "report": (["report", before], numpy),
        "report --html": (["report", before, f"--html={case.folder / 'report.html'}"], numpy),
        "compare": (["compare", before, after, "--threshold=1000"], numpy),
        "plan": (["plan", case.config, *cluster.split()], transformers),
    }
    for name, (arguments, floor) in features.items():
        yield versus(f"`dplab {name}`, {case.name}", python("-m", "dplab", *arguments), *floor)
    yield versus(f"`dplab record`, {case.name}", timed(case.job, "again"), "the job alone", timed(case.job), 3)
