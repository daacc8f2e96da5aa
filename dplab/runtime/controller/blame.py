"""Saying which rank failed, where and why."""

import linecache
import re
import signal
import sys
from collections.abc import Sequence

from dplab.errors import BAD_CONNECTION, Hang, WorkerError, WorkloadError
from dplab.runtime.controller.process import WorkerProcess
from dplab.runtime.protocol import Failed
from dplab.tracing.progress import Position

_STEP_PHASES = ("report", "data", "forward", "backward", "sync", "clip", "optimizer", "rebuild")
_FRAME = re.compile(r'^( *)File "(.+)", line (\d+),? in (.+)\n(?!\1  )', re.MULTILINE)
_OWN_FRAME = re.compile(r"dplab/(runtime|tracing|training)/|runpy|threading")
_WAITING = re.compile(r"torch/(distributed|autograd|cuda)/|\.wait\(")
_LESS_MEMORY = "Use a smaller batch (with accumulate= to make up for it), a smaller model, or fewer ranks."


def raised(rank: int, failure: Failed, position: Position) -> WorkerError:
    if not failure.traceback:
        return WorkloadError(f"Rank {rank}, {_where(position)}: {failure.summary}", rank)
    hint = ""
    if re.search(r"out of memory|can't allocate memory|MemoryError", failure.summary):
        hint = f"\nIt ran out of memory. {_LESS_MEMORY}"
    elif position.phase == "data" and failure.summary.startswith(("StopIteration", "IndexError")):
        hint = "\nIt ran out of data. Every rank needs (warmup + steps) × accumulate batches; wrap the index around."
    elif position.phase == "connecting" and "NCCL" in failure.summary:
        hint = f"\n{BAD_CONNECTION}"
    elif position.phase == "loading":
        hint = "\nThe workload could not be unpickled. Modules that it uses must be importable from sys.path."
    header = f"Rank {rank} failed {_where(position)}: {failure.summary}{hint}"
    return WorkerError(f"{header}\n\n{_with_source(failure.traceback)}", rank)


def died(worker: WorkerProcess, position: Position, last_output: Sequence[str]) -> WorkerError:
    code = worker.exit_code(patience_s=1.0)
    if code is None:
        cause = "closed its pipe to the controller"
    elif code < 0:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
        cause = f"was killed by {name} (signal {-code})"
    else:
        cause = f"exited with code {code}"
    parts = [f"Rank {worker.rank} {cause} {_where(position)}."]
    if code == -signal.SIGKILL:
        parts[0] += f" Unless you sent it, the system ran out of memory. {_LESS_MEMORY}"
    if stack := _stacks(worker.stack()):
        parts.append(stack)
    if last_output:
        parts.append("Its last output:\n" + "\n".join(last_output))
    return WorkerError("\n\n".join(parts), worker.rank)


def waits_for_peers(file: str, line: int) -> bool:
    """By the innermost frame of a rank's stack."""
    return bool(_WAITING.search(f"{file} {linecache.getline(file, line)}"))


def _is_busy(worker: WorkerProcess) -> bool:
    innermost = _FRAME.search(worker.stack().split("\n\n")[-1].replace("\n", "\n\n"))  # the main thread comes last
    return not (innermost and waits_for_peers(innermost[2], int(innermost[3])))


def hung(workers: Sequence[WorkerProcess], positions: Sequence[Position], timeout_s: float) -> Hang:
    """`workers` are those that have not answered."""
    stopped = [worker for worker in workers if worker.is_stopped()]
    culprit = min(stopped or workers, key=lambda worker: positions[worker.rank][:2])
    own = positions[culprit.rank]
    all_stuck = not stopped and len(workers) == len(positions) > 1 and all(other[:2] == own[:2] for other in positions)
    if all_stuck and 0 < len(busy := list(filter(_is_busy, workers))) < len(workers):
        culprit, all_stuck = busy[0], False
    if stopped:
        verdict = f"Rank {culprit.rank} is stopped (SIGSTOP) {_where(own)}."
    elif all_stuck:
        verdict = f"All ranks are stuck {_where(own)}."
    else:
        verdict = f"Rank {culprit.rank} is behind, {_where(own)}."
    others = [
        f"Rank {rank} is {_where(position)}."
        for rank, position in enumerate(positions)
        if position[:2] != own[:2] and position.phase != "idle"
    ]
    header = " ".join([f"No progress for {timeout_s:g} s.", verdict, *others[:3]])
    remedy = BAD_CONNECTION if own.phase == "connecting" else "If it is only slow, raise timeout_s."
    message = f"{header} {remedy}\n\nRank {culprit.rank}'s {_stacks(culprit.stack())}"
    return Hang(message, culprit.rank, verdict, has_culprit=not all_stuck)


def different_models(signatures: Sequence[dict[str, str]]) -> WorkloadError | None:
    listed = [list(signature.items()) for signature in signatures]
    usual = max(range(len(listed)), key=lambda rank: listed.count(listed[rank]))
    expected = signatures[usual]
    for rank, own in enumerate(signatures):
        if listed[rank] == listed[usual]:
            continue
        if name := next((name for name in expected | own if own.get(name) != expected.get(name)), None):
            difference = f"{name} is {own.get(name, 'missing')} on rank {rank} and "
            difference += f"{expected.get(name, 'missing')} on rank {usual}"
        else:
            name = next(mine for mine, theirs in zip(own, expected, strict=True) if mine != theirs)
            difference = f"{name} is defined earlier on rank {rank} than on rank {usual}"
        remedy = "The model factory must build the same parameters, in the same order, on every rank."
        return WorkloadError(f"Ranks built different models: {difference}. {remedy}", rank)
    return None


def _where(position: Position) -> str:
    if position.phase not in _STEP_PHASES:
        return {
            "start-up": "between steps" if position.moves else "before its first step",
            "connecting": "while connecting to the others",
            "loading": "while loading the workload",
            "wrapping": "while wrapping the model",
            "call": "in the called function",
            "idle": "between commands",
        }.get(position.phase, f"in the {position.phase}")
    step = f"step {position.step}" if position.step >= 0 else "a warm-up step"
    if position.phase == "backward":
        launched = f"after launching bucket {position.buckets - 1}" if position.buckets else "before any bucket"
        return f"in backward of {step}" + f", {launched}" * position.traced
    return f"in {position.phase} of {step}"


def _stacks(dump: str) -> str:
    """faulthandler's dump as tracebacks, for the threads that run the user's code."""
    threads = [re.findall(r"^  File .*\n", thread, re.MULTILINE) for thread in dump.split("\n\n")]
    # On a GPU, backward runs the user's hooks on another thread than the main one.
    kept = [[frame for frame in frames if not _OWN_FRAME.search(frame)] for frames in threads]
    kept = [own for own, frames in zip(kept, threads, strict=True) if own and "emulation.py" not in "".join(frames)]
    if not kept and any(threads):
        kept = [[frames for frames in threads if frames][-1][:1]]
    return "\n".join("Python stack (most recent call last):\n" + _with_source("".join(own[::-1])) for own in kept[::-1])


def _with_source(traceback: str) -> str:
    """Add the lines that a rank could not print: the source of a cell exists only in the controller."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None

    def complete(frame: re.Match[str]) -> str:
        indent, file, number, function = frame.groups()
        cell = shell and shell.compile.format_code_name(file)
        place = " ".join(cell) if cell else f'File "{file}"'
        source = linecache.getline(file, int(number)).strip()
        return f"{indent}{place}, line {number}, in {function}\n" + (f"{indent}  {source}\n" if source else "")

    return _FRAME.sub(complete, traceback)
