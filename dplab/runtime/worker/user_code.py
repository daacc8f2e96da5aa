"""Unpacking the user's code as it is now, and not as an earlier run imported it."""

import importlib
import io
import linecache
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from dplab.runtime.protocol import PickledObject

_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]) + os.sep,
)


class UserCode:
    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self._versions: dict[str, tuple[str, int | None]] = {}

    def unpack(self, packed: PickledObject) -> Any:
        sys.path[:] = packed.sys_path
        os.chdir(packed.cwd)
        # All go if one has changed: the others may hold names from it.
        if any(_modified(file) != modified for file, modified in self._versions.values()):
            for name in self._versions:
                sys.modules.pop(name, None)
                self._seen.discard(name)
            self._versions.clear()
            linecache.clearcache()
        importlib.invalidate_caches()
        unpacked = torch.load(io.BytesIO(packed.pickled), map_location="cpu", weights_only=False)
        self.note_imports()
        return unpacked

    def note_imports(self) -> None:
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            if file.startswith(os.sep) and file.endswith(".py") and not file.startswith(_INSTALLED):
                self._versions[name] = (file, _modified(file))


def _modified(file: str) -> int | None:
    try:
        return Path(file).stat().st_mtime_ns
    except OSError:
        return None
