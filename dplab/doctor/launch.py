"""Running the doctor's stages on a Lab's ranks, or as one rank of a job under torchrun."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from unittest import mock

import torch
import torch.distributed as dist

from dplab.costs.link import Link
from dplab.doctor.examination import STAGES, Examination, unchecked
from dplab.doctor.report import Check, Report, named
from dplab.errors import BAD_CONNECTION, Hang, WorkerError
from dplab.progress import progress_bar
from dplab.runtime.controller.blame import waits_for_peers
from dplab.runtime.controller.lab import Lab
from dplab.runtime.controller.pickling import pack
from dplab.runtime.controller.pool import SLOWEST_CONNECTION_S
from dplab.runtime.protocol import Call
from dplab.runtime.shared_state import SharedState
from dplab.runtime.worker.launched import join_launched_job
from dplab.runtime.worker.rank_context import RankContext

_START = "start-up"
_BEAT_S = 0.5
_NO_HANG = Check("hang", "passed", "Every collective, and every pair's exchange, ended.")
_STUCK_RANK = "see what that process does, with `py-spy dump` and `dmesg`; restart it, or leave its device out."


@contextmanager
def _nccl_logging() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=f"{folder}/nccl-%p"),
    ):
        yield


def _ended_by(report: Report, stage: str, failure: Check) -> Report:
    later = list(STAGES)[list(STAGES).index(stage) if stage in STAGES else 0 :]
    report.checks += [failure, *(own for each in later for own in unchecked(each, f"The ranks stopped at {stage}."))]
    return report


def _hang(stage: str, what: str, ranks: list[int]) -> Check:
    return Check("hang", "failed", f"A hang at {stage}: {what}", _STUCK_RANK if ranks else BAD_CONNECTION, ranks)


def _crash(cause: str, rank: int) -> Check:
    return Check("ranks", "failed", cause, "see that rank's own error, on stderr.", [rank])


_examination = cache(Examination)  # a rank's, through all stages


def _on_rank(stage: str, expected: Link | None, context: RankContext) -> Report:
    return _examination(context, expected).run(stage)


def _run_stage(lab: Lab, stage: str, expected: Link | None, timeout_s: float) -> Report:
    command = Call(pack(partial(_on_rank, stage, expected), "The stage"), with_context=True)
    with lab.supervisor.lease(lambda line: None) as lease:  # the ranks print only the profiler's chatter
        report: Report = lease.call(command, timeout_s)[0]
    return report


def in_a_lab(world_size: int | None, device: str | None, expected: Link | None, timeout_s: float) -> Report:
    report, stage = Report(), _START
    try:
        with _nccl_logging(), Lab(world_size, device) as lab, progress_bar(total=len(STAGES), unit="stage") as bar:
            report.hardware = lab.supervisor.hardware.describe()
            for stage in STAGES:
                bar.set_description(stage)
                report = _run_stage(lab, stage, expected, timeout_s)
                bar.update()
    except Hang as hang:
        failure = _hang(stage, hang.verdict, [hang.rank] * hang.has_culprit)
        uses_nccl = device != "cpu" and torch.cuda.device_count() > 1
        if uses_nccl and not hang.has_culprit and _works_without_p2p(world_size, timeout_s):
            failure = failure._replace(
                evidence=f"{failure.evidence} With NCCL_P2P_DISABLE=1 it works: peer-to-peer hangs."
            )
        return _ended_by(report, stage, failure)
    except WorkerError as error:
        print(error, file=sys.stderr)
        return _ended_by(report, stage, _crash(str(error).splitlines()[0], error.rank))
    report.checks.append(_NO_HANG)
    return report


def _works_without_p2p(world_size: int | None, timeout_s: float) -> bool:
    try:
        with mock.patch.dict(os.environ, NCCL_P2P_DISABLE="1"), Lab(world_size, "cuda") as lab:
            _run_stage(lab, "pairs", None, timeout_s)
    except WorkerError:
        return False
    return True


class _Watchdog:
    """Under torchrun no controller watches the ranks. Each tells the launcher's store how it is, from a thread."""

    def __init__(self, store: dist.Store, timeout_s: float, publish: Callable[[Report], None]) -> None:
        # Its own connection: the main thread may be blocked on the other.
        self._store = dist.PrefixStore("dplab-doctor", store.clone())
        self._timeout_s, self._publish = timeout_s, publish
        self._rank, self._ranks = int(os.environ["RANK"]), range(int(os.environ["WORLD_SIZE"]))
        self.done, self.shared = threading.Event(), SharedState()
        self.begin(_START, Report())
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def begin(self, stage: str, report: Report) -> None:
        self._stage, self._report = stage, report
        self._deadline = time.monotonic() + max(self._timeout_s, 2 * SLOWEST_CONNECTION_S * (stage == _START))

    def report_error(self, error: Exception) -> None:
        """Only the first: the others' errors follow from it."""
        if self._store.add("asked", 1) == 1:
            cause = f"Rank {self._rank} failed: {type(error).__name__}: {error}".splitlines()[0]
            self._publish(_ended_by(self._report, self._stage, _crash(cause, self._rank)))

    def _watch(self) -> None:
        seen = self.shared.snapshot()
        while time.monotonic() < self._deadline and not self._store.add("asked", 0):
            if seen != (seen := self.shared.snapshot()):
                self.begin(self._stage, self._report)
            if self.done.wait(_BEAT_S):
                return
        reports = self._store.add("asked", 1) == 1  # the first to ask; rank 0 may be the one that is stuck
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        self._store.set(
            str(self._rank), "waits" if waits_for_peers(frame.f_code.co_filename, frame.f_lineno) else "works"
        )
        time.sleep(4 * _BEAT_S if reports else SLOWEST_CONNECTION_S)
        states = [self._store.get(str(own)).decode() if self._store.check([str(own)]) else "" for own in self._ranks]
        silent, working = ([rank for rank, own in enumerate(states) if own == each] for each in ("", "works"))
        if silent:
            failure = _hang(self._stage, f"{named(silent)} gave no sign of life.", silent)
        elif 0 < len(working) < len(states):
            failure = _hang(
                self._stage, f"{named(working)} did not come to the collective that the others wait in.", working
            )
        else:
            failure = _hang(self._stage, "all ranks are stuck in the same place.", [])
        self._publish(_ended_by(self._report, self._stage, failure))
        os._exit(1)  # the main thread is stuck in a collective


def as_rank(device: str | None, expected: Link | None, timeout_s: float, publish: Callable[[Report], None]) -> Report:
    """One rank publishes the report. After a hang it then ends, and torchrun ends the others."""
    store = next(dist.rendezvous("env://", timeout=timedelta(seconds=10 * SLOWEST_CONNECTION_S)))[0]
    watchdog = _Watchdog(store, timeout_s, publish)
    try:
        with _nccl_logging():
            examination = Examination(join_launched_job(device, watchdog.shared, store), expected)
            for stage in STAGES:
                watchdog.begin(stage, examination.report)
                examination.run(stage)
    except Exception as error:
        watchdog.report_error(error)
        raise
    watchdog.done.set()
    watchdog.thread.join()
    examination.report.checks.append(_NO_HANG)
    if dist.get_rank() == 0:
        publish(examination.report)
    dist.barrier()  # or torchrun would end rank 0 as soon as another had exited with 1
    dist.destroy_process_group()
    return examination.report
