"""Every change that dplab makes to torch while it traces. All are made and undone here.

Note [Two ways in]
Python code reaches a backend through the methods of ProcessGroup. Wrapping those is cheap, so they stay wrapped
in every step. DDP's reducer, functional collectives and compiled graphs call from C++, and meet Python nowhere.
They do pass torch's dispatcher, so a kernel of ours goes in there, but only for the steps that are traced.

Neither way touches the user's model, groups or Work objects. A communication hook would: with any hook DDP stops
folding 1/N into its copy. So would a substitute process group, which breaks `join` and copies of the model.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from dplab.tracing import torch_private

Launch = Callable[[], Any]  # makes the real call


class Signature(NamedTuple):
    kind: str
    whole: int | None  # which argument holds the collective's bytes


_METHODS = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), Signature("all_reduce", 0)),
    **dict.fromkeys(torch_private.ALL_GATHER_METHODS, Signature("all_gather", 0)),
    **dict.fromkeys(torch_private.REDUCE_SCATTER_METHODS, Signature("reduce_scatter", 1)),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), Signature("all_to_all", 1)),
    **dict.fromkeys(("barrier", "monitored_barrier"), Signature("barrier", None)),
    **dict.fromkeys(("recv", "recv_anysource"), Signature("recv", 0)),
    **{kind: Signature(kind, 0) for kind in ("broadcast", "reduce", "scatter", "send")},
    **dict.fromkeys(("gather", "gather_single", "gather_into_tensor"), Signature("gather", 1)),
}
# Those that torch's own C++ calls. They take the same tensors as the methods, and then the group.
_OPERATORS = {
    "allreduce_": Signature("all_reduce", 0),
    "allreduce_coalesced_": Signature("all_reduce", 0),
    "broadcast_": Signature("broadcast", 0),
    "allgather_": Signature("all_gather", 0),
    "_allgather_base_": Signature("all_gather", 0),
    "allgather_into_tensor_coalesced_": Signature("all_gather", 0),
    "_reduce_scatter_base_": Signature("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": Signature("reduce_scatter", 1),
    "alltoall_base_": Signature("all_to_all", 1),
    "send": Signature("send", 0),
    "recv_": Signature("recv", 0),
}


class Call(NamedTuple):
    signature: Signature
    group: dist.ProcessGroup
    arguments: tuple[Any, ...]  # without the group
    from_cpp: bool


class Listener(Protocol):
    def on_call(self, call: Call, launch: Launch) -> Any:
        """Returns what `launch` does: a Work, or None."""

    def on_wait(self, awaited: object, wait: Launch) -> Any:
        """For a Work, or for the result of a functional collective."""

    def on_coalesced(self, group: dist.ProcessGroup, start: bool, launch: Launch) -> Any: ...


class Gate:
    """While it is closed, the calls of modules are part of something that is being timed, and are not reported."""

    closed = False


class Patches:
    """Other tools wrap the same functions, so each patch wraps what it finds, and undoes only itself."""

    def __init__(self) -> None:
        self._active = True
        self._undo: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], *, runs_user_code: bool = False) -> None:
        """`owner.name(*arguments)` becomes `around(real, *arguments)`, which the compiler never sees."""
        real = getattr(owner, name)
        wraps = functools.wraps(real)
        if owner in (dist.ProcessGroup, dist.Work):
            real = _from_a_frame_named(name, real)

        @wraps
        def patched(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or not self._active:
                return real(*arguments, **keywords)
            return around(real, *arguments, **keywords)

        torch_private.never_compile(patched)
        torch_private.never_compile(getattr(around, "func", around), recursive=not runs_user_code)
        self._replace(owner, name, patched)

    def _replace(self, owner: Any, name: str, patched: Callable[..., Any]) -> None:
        inherited, original = name not in vars(owner), vars(owner).get(name)

        def undo() -> None:
            if vars(owner).get(name) is patched:  # else a later patch calls ours, which now only passes on
                delattr(owner, name) if inherited else setattr(owner, name, original)

        setattr(owner, name, patched)
        self._undo.append(undo)

    def on_close(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def close(self) -> None:
        self._active = False
        while self._undo:
            self._undo.pop()()

    def listen_to_python(self, listener: Listener) -> None:
        def on_method(signature: Signature, real: Any, group: Any, *arguments: Any, **keywords: Any) -> Any:
            call = Call(signature, group, (*arguments, *keywords.values()), False)
            _from_python.depth += 1
            try:
                return listener.on_call(call, functools.partial(real, group, *arguments, **keywords))
            finally:
                _from_python.depth -= 1

        def on_wait(real: Any, work: Any, *arguments: Any, **keywords: Any) -> Any:
            return listener.on_wait(work, functools.partial(real, work, *arguments, **keywords))

        def on_coalesced(start: bool, real: Any, group: Any, *arguments: Any, **keywords: Any) -> Any:
            return listener.on_coalesced(group, start, functools.partial(real, group, *arguments, **keywords))

        for name in _METHODS.keys() & vars(dist.ProcessGroup).keys():
            self.wrap(dist.ProcessGroup, name, functools.partial(on_method, _METHODS[name]))
        self.wrap(dist.Work, "wait", on_wait)
        for name, start in zip(torch_private.COALESCING_METHODS, (True, False), strict=True):
            self.wrap(dist.ProcessGroup, name, functools.partial(on_coalesced, start))
        self.on_close(lambda: DISPATCHER.listen(listener, False))

    def listen_to_modules(self, gate: Gate, around: Callable[..., Any]) -> None:
        """Every layer's call comes here, so within a model this takes the place of torch's own frame."""
        direct = torch_private.is_torchs_module_call(torch.nn.Module.__call__)
        self.wrap(torch.nn.Module, "__call__", around, runs_user_code=True)
        self._replace(torch.nn.Module, "__call__", call := torch_private.module_call(gate, direct))
        for owner, name in torch_private.MODULE_CALL_KNOWN_TO_COMPILER if direct else ():
            self._replace(owner, name, call)  # or it would trace through ours, for every layer

    def listen_to_compiler(self, on_compilation: Callable[[str, bool], None]) -> None:
        handler = torch_private.COMPILER_CALLBACKS

        def on_start(about: Any) -> None:
            on_compilation(about.compile_id, True)

        def on_end(about: Any) -> None:
            on_compilation(about.compile_id, False)

        def register() -> None:
            handler.start_callbacks.append(on_start)
            handler.end_callbacks.append(on_end)

        def clear(real: Any, own: Any) -> None:  # torch.compiler.reset calls it
            real(own)
            register()

        register()
        self.wrap(type(handler), "clear", clear)
        self.on_close(lambda: handler.start_callbacks.remove(on_start))
        self.on_close(lambda: handler.end_callbacks.remove(on_end))

    def listen_to_streams(self, on_wait: Callable[[Any, Launch], Any]) -> None:
        """FSDP's compute waits for its side streams, and not for the collectives on them."""

        def on_wait_event(real: Any, stream: Any, event: Any) -> Any:  # wait_stream calls it too
            return on_wait(stream, functools.partial(real, stream, event))

        self.wrap(torch.cuda.Stream, "wait_event", on_wait_event)

    def listen_to_graphs(self, on_capture: Callable[[Any, bool], None], on_replay: Callable[[Any], None]) -> None:
        def begin(real: Any, graph: Any, *arguments: Any, **keywords: Any) -> Any:
            on_capture(graph, True)
            try:
                return real(graph, *arguments, **keywords)
            except BaseException:
                on_capture(graph, False)
                raise

        def end(real: Any, graph: Any) -> Any:
            try:
                return real(graph)
            finally:
                on_capture(graph, False)

        def replay(real: Any, graph: Any) -> Any:
            on_replay(graph)
            return real(graph)

        for name, around in (("capture_begin", begin), ("capture_end", end), ("replay", replay)):
            self.wrap(torch.cuda.CUDAGraph, name, around)


def _from_a_frame_named(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """For a subclass written in Python, pybind11 takes a patch for an override and calls it again, for ever,
    unless the caller looks like that override calling its base."""

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return method(self, *arguments, **keywords)

    call.__code__ = call.__code__.replace(co_name=name)
    return call


class _Dispatcher:
    """An operator has room for one kernel of ours, so all tracers of a process share it."""

    def __init__(self) -> None:
        self._listeners: tuple[Listener, ...] = ()
        self._lock = threading.Lock()
        self._remove: Callable[[], None] | None = None
        # Another thread may have looked a kernel up, and be waiting for the GIL while it is removed.
        self._retired: deque[object] = deque(maxlen=256)

    def listen(self, listener: Listener, listening: bool) -> None:
        if listening == (listener in self._listeners):
            return
        with self._lock:
            others = tuple(own for own in self._listeners if own is not listener)
            self._listeners = (*others, listener) if listening else others
            if self._listeners and not self._remove:
                self._remove, kernels = torch_private.register_kernels(self._kernels)
                self._retired.append(kernels)
            elif self._remove and not self._listeners:
                self._remove()
                self._remove = None

    @functools.cached_property
    def _kernels(self) -> dict[str, Callable[..., Any]]:
        kernels = {f"c10d::{name}": self._collective_kernel(f"c10d::{name}", own) for name, own in _OPERATORS.items()}
        return kernels | {torch_private.WAIT_TENSOR: self._wait_kernel()}

    def _collective_kernel(self, name: str, signature: Signature) -> Callable[..., Any]:
        redispatch, place = torch_private.redispatcher(name), torch_private.group_position(name)

        def kernel(keys: Any, *arguments: Any) -> Any:
            if _from_python.depth or torch.compiler.is_compiling():
                return redispatch(keys, *arguments)
            result = real_work = None

            def launch() -> Any:
                nonlocal result, real_work
                result = redispatch(keys, *arguments)
                real_work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
                return real_work

            group = dist.ProcessGroup.unbox(arguments[place])
            call = Call(signature, group, (*arguments[:place], *arguments[place + 1 :]), True)
            chain: Launch = launch
            for listener in self._listeners:
                chain = functools.partial(listener.on_call, call, chain)
            if (work := chain()) is real_work:
                return result
            held = torch_private.boxed_work(work.get_future())  # only an emulated link puts in a Work of its own
            return (*result[:-1], held) if isinstance(result, tuple) else held

        torch_private.never_compile(kernel, recursive=True)
        return kernel

    def _wait_kernel(self) -> Callable[..., Any]:
        redispatch = torch_private.redispatcher(torch_private.WAIT_TENSOR)

        def kernel(keys: Any, tensor: torch.Tensor) -> Any:
            chain: Launch = functools.partial(redispatch, keys, tensor)
            for listener in () if torch.compiler.is_compiling() else self._listeners:
                chain = functools.partial(listener.on_wait, tensor, chain)
            return chain()

        torch_private.never_compile(kernel, recursive=True)
        return kernel


class _Depth(threading.local):
    depth = 0


_from_python = _Depth()  # inside a method of ProcessGroup, whose call the kernels must not report again
DISPATCHER = _Dispatcher()
