"""The events of one trace file that say something about a training step."""

import gc
import gzip
import zlib
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dplab.progress import progress_bar
from dplab.units import format_bytes

LARGEST_TRACE = 4 * 2**30  # unpacked
_MOST_COMPRESSION = 200  # gzip packs a trace 10 to 30 times, and a bomb 1,000 times
_CHUNK = 2**22
_EVENTS_AT_ONCE = 20_000
_REMEDY = "Pass a file from Timeline.save or torch.profiler's export_chrome_trace, or dplab.record's folder."

_KERNELS = {"kernel", "Kernel"}
_COPIES = {"gpu_memcpy", "gpu_memset", "Memcpy", "Memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "Runtime"}
_HOST = {"cpu_op", "user_annotation", "Operator", ""}
# What an event on the host marks, by the start of its name. The first match counts.
_ROLES = {
    "ProfilerStep#": "step",
    "DistributedDataParallel.forward": "forward",
    "FullyShardedDataParallel.forward": "forward",
    "FSDP::root_pre_forward": "forward",
    "enumerate(DataLoader)": "loader",
    "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad": "gradient",
    "autograd::engine::evaluate_function": "backward",
    "torch::autograd::AccumulateGrad": "shape",
    "torch::distributed::reducer::": "shape",
    "torch.distributed.ddp.reducer::copy_bucket_to_grad": "copy_out",
    "Optimizer.step#": "optimizer",
    "nccl:": "nccl",
    "gloo:": "gloo",
    "c10d::": "c10d",
    "record_param_comms": "comms",
}


class NotATrace(ValueError):
    pass


class _Correlated(msgspec.Struct, gc=False):
    correlation: int | str | None = None


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str | int = ""
    ts: float = 0.0
    dur: float = 0.0
    tid: int | str = 0
    args: _Correlated | None = None


class _Arguments(msgspec.Struct):
    args: dict[str, Any] = {}


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[msgspec.Raw]
    distributed_info: dict[str, Any] = {}
    device_properties: list[dict[str, Any]] = []
    base_time_nanoseconds: int = 0


class Event(NamedTuple):
    """Times are microseconds, whatever the file's displayTimeUnit says."""

    start: float
    end: float
    name: str
    thread: int | str
    raw: msgspec.Raw

    def arguments(self) -> dict[str, Any]:
        return msgspec.json.decode(self.raw, type=_Arguments).args


KERNEL_ROW = np.dtype([("start", "f8"), ("end", "f8"), ("launch", "f8"), ("is_copy", "?")])


@dataclass
class Events:
    distributed: dict[str, Any]
    device_name: str
    base_ns: int
    host: dict[str, list[Event]]  # by role, by start
    kernels: np.ndarray  # of compute, by launch; -inf where the launch came before the trace
    nccl_kernels: list[tuple[Event, float, int | str | None]]  # with the launch's time and thread
    extent: tuple[float, float]


@cache
def _role(name: str) -> str | None:
    return next((role for prefix, role in _ROLES.items() if name.startswith(prefix)), None)


def read_events(path: Path) -> Events:
    collecting = gc.isenabled()
    gc.disable()  # nothing here is cyclic, and the collector would walk through all of it again and again
    try:
        return _sort_out(path, _decode(path))
    except msgspec.ValidationError as error:
        raise NotATrace(f"Cannot open {path}: it is not a dplab run or a trace ({error}). {_REMEDY}") from None
    except RecursionError:
        raise NotATrace(f"Cannot open {path}: its JSON is nested far deeper than a trace's. {_REMEDY}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(
            f"Cannot open {path}: it is truncated or damaged ({error}). Copy or export it again."
        ) from None
    finally:
        _role.cache_clear()
        if collecting:
            gc.enable()


def _bar(path: Path, total: int, unit: str) -> AbstractContextManager[Any]:
    return progress_bar(total=total, desc=path.name, unit=unit, unit_scale=True, delay=1)


def _decode(path: Path) -> _Document:
    size, text = path.stat().st_size, bytearray()
    too_large = (
        f"Cannot open {path}: it holds more than {format_bytes(LARGEST_TRACE)}. Profile fewer steps, without stacks."
    )
    if size > LARGEST_TRACE:
        raise ValueError(too_large)
    with path.open("rb") as file, _bar(path, size, "B") as bar:
        source: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        text += source.read(_CHUNK).removeprefix(b"\xef\xbb\xbf")
        if not text.lstrip().startswith((b"{", b"[")):
            raise NotATrace(f"Cannot open {path}: it is {'not a dplab run or a trace' if text else 'empty'}. {_REMEDY}")
        while chunk := source.read(_CHUNK):
            text += chunk
            bar.update(file.tell() - bar.n)
            if len(text) > LARGEST_TRACE:
                raise ValueError(too_large)
            if len(text) > _MOST_COMPRESSION * file.tell() + 4 * _CHUNK:
                raise ValueError(
                    f"Cannot open {path}: it unpacks to over {_MOST_COMPRESSION} times its size, which no trace does. "
                    "If you trust it, gunzip it first."
                )
    document = msgspec.json.decode(text, type=_Document | list[msgspec.Raw], strict=False)
    return _Document(document) if isinstance(document, list) else document


def _sort_out(path: Path, document: _Document) -> Events:
    decode = msgspec.json.Decoder(_Event, strict=False).decode
    host: defaultdict[str, list[Event]] = defaultdict(list)
    launches: dict[Any, tuple[float, int | str | None]] = {}
    kernels, nccl = [], []
    first, last = np.inf, -np.inf
    everything = document.trace_events
    with _bar(path, len(everything), " events") as bar:
        for offset in range(0, len(everything), _EVENTS_AT_ONCE):
            batch = everything[offset : offset + _EVENTS_AT_ONCE]
            for raw, event in zip(batch, map(decode, batch), strict=True):
                if event.ph != "X":
                    continue
                category, start = event.cat, event.ts
                if category in _HOST:
                    end = start + event.dur
                    first, last = start if start < first else first, end if end > last else last
                    if role := _role(event.name):
                        host[role].append(Event(start, end, str(event.name), event.tid, raw))
                elif category in _LAUNCHES and event.args:
                    launches[event.args.correlation] = start, event.tid
                elif category in _KERNELS or category in _COPIES:
                    correlation, name = event.args.correlation if event.args else None, str(event.name)
                    if "nccl" in name[:12] and "Kernel" in name[:40]:
                        nccl.append((Event(start, start + event.dur, name, event.tid, raw), correlation))
                    else:
                        kernels.append((start, start + event.dur, correlation, category in _COPIES))
            bar.update(len(batch))

    launches[None] = unseen = (-np.inf, None)
    table = np.array(
        [(start, end, launches.get(own, unseen)[0], copy) for start, end, own, copy in kernels], KERNEL_ROW
    )
    first, last = min(first, table["start"].min(initial=np.inf)), max(last, table["end"].max(initial=-np.inf))
    if first > last:
        raise NotATrace(f"Cannot open {path}: it has none of torch.profiler's operators or kernels. {_REMEDY}")
    for own in host.values():
        own.sort(key=lambda event: event.start)
    return Events(
        distributed=document.distributed_info,
        device_name=str(next((own.get("name", "") for own in document.device_properties), "") or "a GPU"),
        base_ns=document.base_time_nanoseconds,
        host=host,
        kernels=table[np.argsort(table["launch"], kind="stable")],
        nccl_kernels=[(event, *launches.get(own, unseen)) for event, own in nccl],
        extent=(float(first), float(last)),
    )
