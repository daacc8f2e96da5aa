"""Packing the user's code and objects for the ranks."""

import io
import marshal
import sys
from annotationlib import Format, ForwardRef, get_annotations
from dataclasses import fields
from operator import itemgetter
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, SimpleNamespace

import cloudpickle
lazy import torch

from dplab import workloads
from dplab.config.workload import Workload
from dplab.runtime.protocol import PickledObject


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> object:
        # cloudpickle drops the code's file name, which a traceback needs to point into the cell.
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, LazyImportType):  # a global from `lazy import`, not yet used
            return itemgetter(0), ([thing.resolve()],)
        # cloudpickle evaluates annotations, which may name what is imported only for a type checker.
        if isinstance(thing, FunctionType) and thing.__annotate__ and thing.__module__ == "__main__":
            thing.__annotations__ = get_annotations(thing, format=Format.FORWARDREF)
        if isinstance(thing, ForwardRef):
            return str, (thing.__forward_arg__,)
        # A DataLoader that has been tried in the notebook keeps its persistent workers, which stay here.
        if type(thing).__name__ == "_MultiProcessingDataLoaderIter":
            return type(None), ()
        return super().reducer_override(thing)


_PICKLING = SimpleNamespace(__name__=__name__, Pickler=_Pickler)


def pack_workload(workload: Workload | str) -> PickledObject | str:
    """A built-in workload travels as its name."""
    workloads.check(workload)
    if isinstance(workload, str):
        return workload
    try:
        return pack(workload, "The workload")
    except TypeError:
        for field in fields(workload):
            pack(getattr(workload, field.name), f"The workload's {field.name}")
        raise


def pack(thing: object, what: str) -> PickledObject:
    # torch.save keeps views of one storage together, and lets a rank load CUDA tensors onto the CPU.
    pickled = io.BytesIO()
    try:
        torch.save(thing, pickled, pickle_module=_PICKLING, pickle_protocol=5)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to the ranks: {error}. It refers, perhaps through a global, to something "
            "that cannot be pickled, such as a lock, an open file, a widget or the Lab. "
            "Create that inside the function instead."
        ) from None
    return PickledObject(pickled.getvalue(), list(sys.path), str(Path.cwd()))
