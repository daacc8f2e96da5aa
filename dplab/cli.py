"""The command line."""

import ast
import contextlib
import os
import shlex
import shutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import msgspec

import dplab
from dplab.io.atomic import check_writable
lazy from dplab import workloads
lazy from dplab.config.workload import Workload
lazy from dplab.diagnosis import gate
lazy from dplab.doctor import launch
lazy from dplab.doctor.report import Report
lazy from dplab.io.recording import recordings_in
lazy from dplab.recording.launching.command import run_recorded
lazy from dplab.recording.options import NO_STEP, Options
lazy from dplab.runtime.worker.launched import run_as_rank
lazy from dplab.view.comparison_report import write_comparison
lazy from dplab.view.doctor_report import write_doctor_report
lazy from dplab.workloads.from_file import workload_in
lazy from dplab.workloads.hugging_face import causal_lm

app = typer.Typer(
    help="See, predict and tune data-parallel training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
SLOWER = UNHEALTHY = 1
FAILED, UNDECIDED = 2, 3
_FINDINGS_SHOWN = 3
_OPEN_ENDED = {"allow_extra_args": True, "ignore_unknown_options": True}

Target = Annotated[
    str, typer.Argument(help="A built-in workload, or FILE.py:NAME of a dplab.Workload. The file is run.")
]
Saved = Annotated[Path, typer.Argument(help="A saved run, a recording's folder, or profiler traces.")]
Ranks = Annotated[int | None, typer.Option(help="Default: every GPU, or two.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError, dplab.WorkerError) as error:
        typer.echo(f"dplab: {error}", err=True)
        raise typer.Exit(FAILED) from None
    except Exception:
        traceback.print_exc()
        raise typer.Exit(FAILED) from None  # Python's own exit code would mean SLOWER


def _json(answer: object) -> str:
    """NaN becomes null, since JSON has no NaN."""
    return msgspec.json.format(msgspec.json.encode(answer, enc_hook=float)).decode()


def _settings(words: list[str]) -> dict[str, Any]:
    """`--bucket-cap-mb 5 --static-graph` as keyword arguments."""
    settings: dict[str, Any] = {}
    name = None
    for word in (part for whole in words for part in (whole.split("=", 1) if whole.startswith("--") else [whole])):
        if word.startswith("--"):
            settings[name := word[2:].replace("-", "_")] = True
        elif name:
            settings[name] = word
            with contextlib.suppress(ValueError, SyntaxError):  # then it is a name, such as zero3
                settings[name] = ast.literal_eval({"true": "True", "false": "False"}.get(word, word))
            name = None
        else:
            raise ValueError(f"Unexpected {word!r}; write settings after the workload, as in --bucket-cap-mb 5.")
    return settings


def _workload(target: str, out: Path | None = None) -> Workload | str:
    file, _, name = target.rpartition(":")
    if not file and not target.endswith(".py"):
        if os.sep in target:
            raise ValueError(
                f"{target} is no workload; pass FILE.py:NAME of a dplab.Workload. For a recording, dplab report gives "
                "the fixes that it can see."
            )
        return target
    file, name = (file, name) if file else (target, "workload")
    if out and out.is_file():
        check_writable(out, [Path(file)])
    return workload_in(file, name)


def _under_torchrun(world_size: int | None) -> bool:
    if (launched := "TORCHELASTIC_RUN_ID" in os.environ) and world_size:
        raise ValueError("Under torchrun, --nnodes and --nproc-per-node give the ranks; leave --world-size out.")
    return launched


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy those that `folder` lacks. Returns the paths of all, in order."""
    package = Path(__file__).parent
    # A wheel carries them inside the package; a checkout has them beside it.
    originals = sorted(package.glob("notebooks/*.ipynb")) or sorted(package.parent.glob("notebooks/*.ipynb"))
    for original in originals:
        with (
            contextlib.suppress(FileExistsError),
            original.open("rb") as source,
            (folder / original.name).open("xb") as copy,
        ):
            shutil.copyfileobj(source, copy)
    return [folder / original.name for original in originals]


@app.command(context_settings=_OPEN_ENDED)
def lab(context: typer.Context) -> None:
    """Copy the notebooks here, overwriting nothing, and open the first. Other options go to JupyterLab."""
    with _plain_errors():
        first = copy_notebooks(Path())[0]
    # Without default_url, the address that JupyterLab prints for a remote browser would not open the notebook.
    opening = f"--LabApp.default_url=/lab/tree/{first.name}"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", opening, *context.args])


@app.command(context_settings=_OPEN_ENDED)
def run(
    context: typer.Context,
    workload: Target,
    out: Annotated[Path | None, typer.Option(help="Where to save it: a file, or under torchrun a folder.")] = None,
    world_size: Ranks = None,
    device: Device = None,
) -> None:
    """Measure a workload, here or under torchrun. Any setting of Lab.run may follow, as in --bucket-cap-mb 5."""
    with _plain_errors():
        settings = _settings(context.args)
        checked, chosen = dplab.Settings().changed(**settings), _workload(workload, out)
        if _under_torchrun(world_size):
            run_as_rank(chosen, checked, out := out or Path("runs/dplab"), device)
            if os.environ["RANK"] == "0":
                typer.echo(f"{dplab.load(out)}\nRecorded in {out}")
            return
        if out:
            check_writable(out)
        with dplab.Lab(world_size, device) as workers:
            measured = workers.run(chosen, **settings)
        typer.echo(measured)
        if out:
            measured.save(out)


@app.command(context_settings=_OPEN_ENDED)
def tune(
    context: typer.Context,
    workload: Target,
    allow: Annotated[
        list[str] | None, typer.Option(help="What may change the result, such as gradient_dtype,accumulate; or all.")
    ] = None,
    budget_s: Annotated[float | None, typer.Option(help="Give the best so far after this many seconds.")] = None,
    world_size: Ranks = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest settings that give the same weights, and print their code. Settings of Lab.run may follow."""
    with _plain_errors(), contextlib.redirect_stdout(sys.stderr):
        chosen, settings = _workload(workload), _settings(context.args)
        with dplab.Lab(world_size, device) as workers:
            tuning = workers.tune(chosen, allow=",".join(allow) if allow else (), budget_s=budget_s, **settings)
    answer = {"kwargs": tuning.kwargs, "gain": tuning.gain._asdict(), "source": tuning.timeline.source}
    more = {"settings": tuning.settings, "options": [own._asdict() for own in tuning.offers], "code": tuning.code()}
    typer.echo(_json(answer | more) if as_json else f"{tuning}\n\n{tuning.code()}")


@app.command(context_settings=_OPEN_ENDED)
def plan(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face config by name or path, or a workload as for run.")],
    gpu: Annotated[str, typer.Option(help="Such as h100-80gb.")],
    world_size: Annotated[int, typer.Option(help="GPUs in all.")],
    global_batch_size: Annotated[int, typer.Option(help="Samples in a step, on all GPUs together.")],
    link: Annotated[
        str | None, typer.Option(help="Such as nvlink-h100; for several nodes, nvlink-h100+infiniband-400g.")
    ] = None,
    ranks_per_node: Annotated[int, typer.Option(help="For a link of two levels.")] = 8,
    sequence_length: Annotated[int, typer.Option(help="Tokens in a sample, for a config.")] = 4096,
    dtype: Annotated[
        str | None, typer.Option(help="Of the weights: fp32 or bf16. Default: fp32, but bf16 under LoRA.")
    ] = None,
    lora_rank: Annotated[int | None, typer.Option(min=1, help="Train only LoRA adapters on all linear layers.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find what fits and what is fastest, with no GPU and no weights. Settings that follow are held fixed."""
    with _plain_errors(), contextlib.redirect_stdout(sys.stderr):
        if not link and world_size > 1:
            raise ValueError("Several GPUs need --link, such as nvlink-h100, or for nodes nvlink-h100+infiniband-400g.")
        links = (link or "").split("+", 1)
        cluster: dplab.Link | str | None = links[0] or None
        if len(links) == 2:
            cluster = dplab.Link.two_level(within=links[0], between=links[1], ranks_per_node=ranks_per_node)
        is_workload = model in workloads.NAMES or ".py" in Path(model).suffix
        workload = _workload(model) if is_workload else causal_lm(model, sequence_length, dtype, lora_rank)
        sizes = {"world_size": world_size, "global_batch_size": global_batch_size}
        found = dplab.plan(workload, gpu=gpu, link=cluster, **sizes, **_settings(context.args))
        fits = bool(found.table["fits"].any())
        answer = {
            "settings": found.settings if fits else None,
            "candidates": found.table.reset_index().to_dict("records"),
        }
        text = _json(answer | {"source": "predicted"}) if as_json else f"{found}\n\n{found.code() if fits else ''}"
    typer.echo(text)


@app.command()
def doctor(
    world_size: Ranks = None,
    device: Device = None,
    link: Annotated[str | None, typer.Option(help="The link to expect, in place of the topology's.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the calibration, for link= and --link.")] = None,
    timeout_s: Annotated[float, typer.Option(min=1, help="So long without progress is a hang.")] = 30,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also write one offline page.")] = None,
) -> None:
    """Check this machine, or under torchrun all of a job's, and dplab's own figures there. Exit with 1 on a fault."""
    with _plain_errors():

        def publish(report: Report) -> None:
            print(_json(report.as_dict()) if as_json else report, file=stdout, flush=True)
            if out and report.link:
                report.link.save(out)
            elif out:
                typer.echo(f"dplab: no link was measured, so {out} is not written.", err=True)
            if html:
                write_doctor_report(report, html)

        expected, stdout = dplab.Link.preset(link) if link else None, sys.stdout
        if len({check_writable(own, [Path(link or "")]) for own in (out, html) if own}) < bool(out) + bool(html):
            raise ValueError(f"--out and --html both name {out}; give each its own file.")
        with contextlib.redirect_stdout(sys.stderr):
            if _under_torchrun(world_size):
                report = launch.as_rank(device, expected, timeout_s, publish)
            else:
                publish(report := launch.in_a_lab(world_size, device, expected, timeout_s))
    raise typer.Exit(0 if report.is_healthy else UNHEALTHY)


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    command: Annotated[list[str], typer.Argument(help="What starts the job, as in: torchrun train.py")],
    out: Annotated[Path, typer.Option(help="The folder for the recording.")] = Path("runs/dplab"),
    trace_every: Annotated[int | None, typer.Option(help="Time the collectives of one step in so many.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Samples in a rank's micro-batch, if not seen.")] = None,
    sequence_length: Annotated[int | None, typer.Option(help="Tokens in a sample, if not seen.")] = None,
) -> None:
    """Run a training script as it is, and record it. The summary goes to stderr; the exit code is the command's."""
    with _plain_errors():
        options = Options.of(out, trace_every, batch_size, sequence_length)
        check_writable((folder := Path(options.folder)) / "recording")
        if not shutil.which(command[0]):
            raise ValueError(f"{command[0]} is no program; write the whole command, as in: -- python train.py")
        earlier = recordings_in(folder).keys()
        code = run_recorded(command, options)
    try:
        if not (new := recordings_in(folder).keys() - earlier):
            failed = f"No training step was seen: the command failed first, with exit code {code}."
            raise ValueError(failed if code else f"{NO_STEP} The job must run on this machine, and keep PYTHONPATH.")
        diagnosis = dplab.diagnose(loaded := dplab.load(out))
        more = f"It made {len(new)} recordings. " * (len(new) > 1)
        summary = (
            f"{loaded}\n\n{diagnosis.text(_FINDINGS_SHOWN)}\n\n{more}For more: dplab report {shlex.quote(str(out))}"
        )
        typer.echo(f"\ndplab: {summary}", err=True)
    except Exception as error:  # the job's own exit code comes first
        typer.echo(f"dplab: {error}", err=True)
    raise typer.Exit(code)


@app.command()
def report(
    path: Saved,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also write one offline page.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Also write a trace for Perfetto.")] = None,
    link: Annotated[str | None, typer.Option(help="The link that the job should have, such as ethernet-100g.")] = None,
) -> None:
    """Summarise and diagnose a run."""
    with _plain_errors():
        loaded = dplab.load(path)
        wanted = [(output, write) for output, write in ((html, loaded.to_html), (trace, loaded.to_trace)) if output]
        writers = {loaded.check_export(output): write for output, write in wanted}
        if len(writers) < len(wanted):
            raise ValueError(f"--html and --trace both name {html}; give each its own file.")
        diagnosis = dplab.diagnose(loaded, link=link)
        for output, write in writers.items():
            write(output)
        about = {"label": loaded.label, "source": loaded.source, "steps": len(loaded.step_numbers)}
        rest: dict[str, Any] = {
            "notes": loaded.notes,
            "summary": loaded.medians,
            "findings": [own._asdict() for own in diagnosis],
        }
        rest["unchecked"] = diagnosis.unchecked
        typer.echo(_json(about | rest) if as_json else f"{loaded}\n\n{diagnosis}")


@app.command()
def compare(
    before: Saved,
    after: Saved,
    threshold: Annotated[
        float, typer.Option(min=0, help="The extra time for the same work that is tolerated, in percent.")
    ] = 5,
    memory_threshold: Annotated[
        float | None, typer.Option(min=0, help="Also fail if peak memory grows by more than this, in percent.")
    ] = None,
    fail_on_findings: Annotated[
        bool, typer.Option("--fail-on-findings", help="Also fail if AFTER has a finding that BEFORE lacks.")
    ] = False,
    fail_on_inconclusive: Annotated[
        bool, typer.Option("--fail-on-inconclusive", help="Exit with 3, not 0, if the runs cannot decide.")
    ] = False,
    allow_different_models: Annotated[
        bool, typer.Option("--allow-different-models", help="Judge runs whose parameters differ.")
    ] = False,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also write one offline page.")] = None,
) -> None:
    """Exit with 1 if AFTER's throughput over wall time is below BEFORE's, beyond the threshold and the noise."""
    with _plain_errors():
        answer = gate.Gate(
            dplab.load(before),
            dplab.load(after),
            threshold=threshold,
            memory_threshold=memory_threshold,
            on_findings=fail_on_findings,
            allow_different_models=allow_different_models,
        )
        if html:
            write_comparison(answer.comparison, html, answer)
        typer.echo(_json(answer.as_dict()) if as_json else answer)
    codes = {gate.PASSED: 0, gate.FAILED: SLOWER, gate.INCONCLUSIVE: UNDECIDED if fail_on_inconclusive else 0}
    raise typer.Exit(codes[answer.result])
