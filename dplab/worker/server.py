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

from dplab.core import messages
from dplab.core.board import Board
from dplab.core.errors import Refusal
from dplab.worker.calibration import calibrate
from dplab.worker.job import Job
from dplab.worker.seat import Seat, take_seat
from dplab.worker.strategies.ddp import TAKES_CAP_LISTS
from dplab.worker.training import Trainer, strategy_class
from dplab.worker.user_code import UserCode

_QUIET_BYTES = 24_000
_OWN_CODE = str(Path(__file__).parent)


class Server:
    seat: Seat

    def __init__(self, pipe: Connection, quiet_pipe: Connection, board: Board, store_fd: int) -> None:
        self._pipe = pipe
        self._quiet_pipe = quiet_pipe
        self._unread_bytes = 0
        self._serials = itertools.count()
        self._board = board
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
                self._send(messages.Done(result), eager=True)
            except BaseException as error:
                self._send(_failure(error), eager=True)
                # Stay until the kernel ends all ranks: leaving would make the peers fail too, and misleadingly.
                while True:
                    signal.pause()

    def _handle(self, command: object) -> Any:
        match command:
            case messages.Survey():
                return messages.Machine(torch.cuda.device_count(), str(torch.__version__), TAKES_CAP_LISTS)
            case messages.Join():
                self.seat = take_seat(command, self._board, self._store_fd)
                return "CPU" if command.gpu is None else torch.cuda.get_device_name(command.gpu)
            case messages.Build():
                return self._build(command)
            case messages.Train():
                assert self._job
                return Trainer(self.seat, self._job, command, partial(self._send, eager=command.eager)).run()
            case messages.Calibrate():
                self.seat.row.enter("calibration")
                return calibrate(self.seat)
            case messages.Weights(rank):
                assert self._job
                weights = (self._job.strategy or self._job.module).state_dict()
                if rank != self.seat.rank:
                    return None
                torch.save(weights, saved := io.BytesIO())
                return saved.getvalue()
            case messages.Call(parcel):
                self.seat.row.enter("loading")
                function = self._code.unpack(parcel)
                self.seat.row.enter("call")
                return cloudpickle.dumps(function(self.seat.rank, self.seat.device))

    def _send(self, message: object, *, eager: bool) -> None:
        pickled = pickle.dumps(message)
        pickled += next(self._serials).to_bytes(messages.SERIAL_BYTES)
        self._unread_bytes += len(pickled)
        # The kernel empties the quiet pipe whenever it is woken, so that one never fills.
        if eager or self._unread_bytes > _QUIET_BYTES:
            self._unread_bytes = 0
            self._pipe.send_bytes(pickled)
        else:
            self._quiet_pipe.send_bytes(pickled)

    def _build(self, command: messages.Build) -> messages.Model:
        seat = self.seat
        seat.row.enter("loading")
        if self._job:
            self._job.release_strategy()
        self._job = None
        gc.collect()
        torch.cuda.empty_cache()
        workload = command.workload if isinstance(command.workload, str) else self._code.unpack(command.workload)
        strategy_class(command.settings).load(seat.device)
        seat.row.enter("model factory")
        self._job = Job(workload, command.settings, seat.device)
        seat.row.enter("idle")
        return self._job.description


def _failure(error: BaseException) -> messages.Failed:
    if isinstance(error, Refusal):
        return messages.Failed(str(error), "")
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    summary = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    return messages.Failed(summary, "".join(traceback.format_exception(type(error), error, frames)))
