"""A rank's command loop."""

import gc
import io
import itertools
import pickle
import signal
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from dplab.errors import Refusal
from dplab.runtime import protocol
from dplab.runtime.shared_state import SharedState
from dplab.runtime.worker.calibration import calibrate
from dplab.runtime.worker.inspection import inspect_job
from dplab.runtime.worker.rank_context import RankContext, join_process_group
from dplab.runtime.worker.trainer import Trainer, strategy_class
from dplab.runtime.worker.user_code import UserCode
from dplab.timeline.observations import ModelDescription
from dplab.training.job import Job

_QUIET_BYTES = 24_000
_OWN_CODE = tuple(str(Path(__file__).parents[2] / folder) for folder in ("runtime", "tracing", "training"))


class Server:
    context: RankContext

    def __init__(self, pipe: Connection, quiet_pipe: Connection, shared: SharedState, store_fd: int) -> None:
        self._pipe = pipe
        self._quiet_pipe = quiet_pipe
        self._unread_bytes = 0
        self._serials = itertools.count()
        self._shared = shared
        self._store_fd = store_fd
        self._code = UserCode()
        self._job: Job | None = None

    def serve(self) -> None:
        gc.freeze()  # or every collection would walk through all of torch
        while True:
            try:
                command = self._pipe.recv()
            except EOFError:
                return
            try:
                result = self._handle(command)
                self._code.note_imports()
                self._send(protocol.Done(result), eager=True)
            except BaseException as error:
                self._send(_failure(error), eager=True)
                # Stay until the controller ends all ranks: leaving would make the peers fail too, and misleadingly.
                while True:
                    signal.pause()

    def _handle(self, command: object) -> Any:
        match command:
            case protocol.Survey():
                return protocol.Machine(torch.cuda.device_count(), str(torch.__version__))
            case protocol.Join():
                self.context = join_process_group(command, self._shared, self._store_fd)
                return "CPU" if command.gpu is None else torch.cuda.get_device_name(command.gpu)
            case protocol.Build():
                return self._build(command)
            case protocol.Train():
                assert self._job
                return Trainer(self.context, self._job, command, partial(self._send, eager=command.eager)).run()
            case protocol.Calibrate():
                self.context.progress.enter("calibration")
                return calibrate(self.context)
            case protocol.Inspect():
                assert self._job
                return inspect_job(self._job)
            case protocol.Weights(rank):
                assert self._job
                weights = (self._job.strategy or self._job.module).state_dict()
                if rank != self.context.rank:
                    return None
                torch.save(weights, saved := io.BytesIO())
                return saved.getvalue()
            case protocol.Call(pickled, with_context):
                self.context.progress.enter("loading")
                function = self._code.unpack(pickled)
                self.context.progress.enter("call")
                context = self.context
                return cloudpickle.dumps(function(context) if with_context else function(context.rank, context.device))

    def _send(self, message: object, *, eager: bool) -> None:
        pickled = pickle.dumps(message)
        pickled += next(self._serials).to_bytes(protocol.SERIAL_BYTES)
        self._unread_bytes += len(pickled)
        # The controller empties the quiet pipe whenever it is woken, so that one never fills.
        if eager or self._unread_bytes > _QUIET_BYTES:
            self._unread_bytes = 0
            self._pipe.send_bytes(pickled)
        else:
            self._quiet_pipe.send_bytes(pickled)

    def _build(self, command: protocol.Build) -> ModelDescription:
        context = self.context
        context.progress.enter("loading")
        if self._job:
            self._job.release_strategy()
        self._job = None
        gc.collect()
        torch.cuda.empty_cache()
        workload = command.workload if isinstance(command.workload, str) else self._code.unpack(command.workload)
        strategy_class(command.settings).load(context.device)
        context.progress.enter("model factory")
        self._job = Job(workload, command.settings, context.device)
        context.progress.enter("idle")
        return self._job.description


def _failure(error: BaseException) -> protocol.Failed:
    if isinstance(error, Refusal):
        return protocol.Failed(str(error), "")
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    summary = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    return protocol.Failed(summary, "".join(traceback.format_exception(type(error), error, frames)))
