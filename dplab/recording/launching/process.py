"""Recording a process of a job that `dplab record` has started, from its first optimizer until it ends."""

import atexit
import json
import os
import sys
import time
from typing import Any

import psutil
import torch.distributed as dist

from dplab.recording.launching.command import VARIABLE
from dplab.recording.options import Options
from dplab.recording.recorder import Recorder
from dplab.tracing.patches import Patches


def _age_ms() -> float:
    since_boot_s = psutil.Process().create_time() - psutil.boot_time()  # exact, where each alone is rounded
    return (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot_s) * 1e3


def start() -> None:
    if VARIABLE not in os.environ:
        return
    options, recorder = Options(*json.loads(os.environ[VARIABLE])), None

    def begin() -> None:
        nonlocal recorder
        recorder = Recorder(options, before_ms=_age_ms())
        recorder.guarded(recorder.start)

    def finish() -> None:
        error = sys.exception() or getattr(sys, "last_exc", None)
        assert recorder
        recorder.finish(None if isinstance(error, SystemExit) and not error.code else error)

    def destroy(real: Any, /, group: Any = None) -> None:
        """Whatever trains after that is another job."""
        if group not in (None, dist.group.WORLD):
            return real(group)
        finish()
        real(group)
        return begin()

    Patches().wrap(dist, "destroy_process_group", destroy)
    atexit.register(finish)
    begin()
