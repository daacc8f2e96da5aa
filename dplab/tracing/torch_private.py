"""Every use of a private name of torch. test_private_names.py fails when one of them changes."""

import functools
import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch._dynamo  # DDP and the optimizers import it on first use; that belongs to start-up
import torch._dynamo.variables.nn_module
import torch.distributed as dist
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

# ProcessGroup's methods, under their present names and their deprecated ones.
ALL_GATHER_METHODS = ("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single",
                      "allgather_into_tensor_coalesced", "all_gather_single_coalesced")  # fmt: skip
REDUCE_SCATTER_METHODS = ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
                          "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced")  # fmt: skip
without_function_modes = torch._C.DisableTorchFunction
MODULE_CALL = torch.nn.Module._call_impl.__code__
JOIN_HOOK = torch.nn.parallel.distributed._DDPJoinHook
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
COMPILER_CALLBACKS: Any = torch._dynamo.callback_handler
MODULE_CALL_KNOWN_TO_COMPILER = [(torch._dynamo.variables.nn_module, "unpatched_nn_module_call")]
SAVED_PREFIX = "_raw_saved_"  # of an autograd node's saved tensors
COALESCING_METHODS = ("_start_coalescing", "_end_coalescing")
WAIT_TENSOR = "_c10d_functional::wait_tensor"
BUFFER_BROADCAST = "_distributed_broadcast_coalesced"
# Every call passes this dispatch key, whatever its device or mode, and torch has no kernel there for collectives.
_KEY = torch._C.DispatchKey.BackendSelect


class DispatchMode(TorchDispatchMode):
    """Without the guard against torch.compile around each operator, which is slow. Its user turns compiling off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Do now what the next forward would do, so that the next step is already a steady one."""
    ddp.reducer._rebuild_buckets()


def ddp_with_final_buckets(
    module: torch.nn.Module, ready_order: list[torch.Tensor], **options: Any
) -> DistributedDataParallel:
    """DDP as it is after its rebuild, without the step in which it would learn the order of the gradients."""

    class Ordered(DistributedDataParallel):
        def _build_params_for_reducer(self) -> tuple[list[torch.Tensor], list[bool]]:
            super()._build_params_for_reducer()
            return ready_order, [False] * len(ready_order)

    ddp = Ordered(module, **options)
    ddp.reducer._push_all_rebuilt_params()
    rebuild_buckets(ddp)
    return ddp


def bucket_members(ddp: DistributedDataParallel) -> list[list[torch.Tensor]]:
    """The parameters of each bucket, in launch order. Allocates a copy of the buckets for a moment."""
    return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def bucket_copies(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    return [bucket.buffer() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def detach_reducer(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


def has_final_buckets(ddp: DistributedDataParallel) -> bool:
    return ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph)


def has_reducer(ddp: DistributedDataParallel) -> bool:
    """Under optimize_ddp="python_reducer" the compiler makes the collectives, and there are no buckets."""
    return not ddp._use_python_reducer


def has_reduced(ddp: DistributedDataParallel) -> bool:
    """False if the last backward began to fill buckets and did not fill all."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def _operator(name: str) -> Any:
    namespace, _, own = name.partition("::")
    return getattr(getattr(torch.ops, namespace), own).default


def group_position(operator: str) -> int:
    return [argument.name for argument in _operator(operator)._schema.arguments].index("process_group")


def redispatcher(operator: str) -> Callable[..., Any]:
    """For a kernel from `register_kernels`, what calls the real one."""
    handle = _operator(operator)._handle
    return lambda keys, *arguments: handle.redispatch_boxed(keys.remove(_KEY), *arguments)


def register_kernels(kernels: Mapping[str, Callable[..., Any]]) -> tuple[Callable[[], None], object]:
    """Returns the function that removes them, and an object that keeps them alive."""
    libraries = {
        name: torch._C._dispatch_library("IMPL", name, "") for name in {own.partition("::")[0] for own in kernels}
    }
    for operator, kernel in kernels.items():
        namespace, _, name = operator.partition("::")
        libraries[namespace].impl(name, _KEY.name, kernel, True)  # type: ignore[call-arg]  # with the dispatch keys

    def remove() -> None:
        for library in libraries.values():
            library.reset()

    return remove, [torch._C._dispatch_get_computed_kernel_for_dispatch_key(operator, _KEY) for operator in kernels]


def boxed_work(future: Any) -> Any:
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """A group may have one for each kind of device, and none for this one."""
    devices = group._device_types
    if not devices:  # it is written in Python
        return group.name()
    return group._get_backend(device if device.type in [own.type for own in devices] else devices[0]).name()


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    """A group that torch does not list, made by hand, is known only by its size."""
    return tuple(dist.distributed_c10d._world.pg_group_ranks.get(group) or range(group.size()))


def never_compile(function: Callable[..., Any], *, recursive: bool = False) -> None:
    """As torch.compiler.disable does, at no cost for each call. With `recursive`, nor what it calls."""
    frames = torch._C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if recursive else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner))


def is_torchs_module_call(function: object) -> bool:
    return function is torch.nn.Module._wrapped_call_impl


def module_call(gate: Any, direct: bool) -> Callable[..., Any]:
    """The present `Module.__call__`, but what torch's own does if that is `direct` and the gate is closed."""
    present = torch.nn.Module.__call__

    @functools.wraps(present)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not gate.closed:
            return present(self, *arguments, **keywords)
        if not direct:
            return present.__wrapped__(self, *arguments, **keywords)  # type: ignore[attr-defined]
        if self._compiled_call_impl is None:
            return self._call_impl(*arguments, **keywords)
        return self._compiled_call_impl(*arguments, **keywords)

    never_compile(call)
    return call


def loader_of(iterator: Any) -> tuple[int, tuple[int, int | None, bool]]:
    """The id of its dataset; its workers, its batch size and whether the workers outlive an epoch."""
    batch_size = getattr(iterator._index_sampler, "batch_size", None)
    return id(iterator._dataset), (iterator._num_workers, batch_size, iterator._persistent_workers)


def is_a(value: object, class_name: str) -> bool:
    """Without importing the class, which may be slow or not installed."""
    return class_name in _class_names(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _class_names(own: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in own.__mro__)


def class_before_sharding(module: torch.nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP" * is_a(module, "FSDPModule"))


def accumulated_by_fsdp(units: list[Any]) -> list[torch.Tensor | None]:
    """Gradients that FSDP2 keeps in the dtype of their reduction, while it does not reduce them."""
    groups = [unit._get_fsdp_state()._fsdp_param_group for unit in units]
    return [own.unsharded_accumulated_grad for group in groups if group for own in group.fsdp_params]


def replicas_of(fsdp1: Any) -> int:
    return across.size() if (across := getattr(fsdp1, "_inter_node_pg", None)) else 1


def whole_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """DeepSpeed's and FSDP1's have the shape of a rank's slice."""
    return tuple(getattr(parameter, "ds_shape", getattr(parameter, "_unpadded_unsharded_size", parameter.shape)))


def parameter_being_accumulated() -> torch.Tensor | None:
    """Inside a hook that runs when a parameter's gradient is ready, as DDP's reducer does."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def in_autograd_callback() -> bool:
    return inside_autograd() and torch._C._current_autograd_node() is None


def hook_of(ddp: DistributedDataParallel) -> str:
    """The name of its communication hook, if it has one."""
    return ddp._get_ddp_logging_data().get("comm_hook", "")


def options_of(ddp: DistributedDataParallel) -> dict[str, Any]:
    """The settings that it was made with."""
    flags = "gradient_as_bucket_view", "find_unused_parameters", "static_graph", "forward_sync_buffers"
    options = {name: getattr(ddp, name) for name in flags}
    options["gradient_dtype"] = {"bf16_compress_hook": "bf16", "fp16_compress_hook": "fp16"}.get(hook_of(ddp))
    if caps := ddp.bucket_bytes_cap_list:
        options["bucket_cap_mb_list"] = [cap / 2**20 for cap in caps]
    elif not ddp.bucket_bytes_cap_default:
        options["bucket_cap_mb"] = ddp.bucket_bytes_cap / 2**20
    return options


def drop_unused_hook(tensor: torch.Tensor) -> None:
    """After its last hook is removed, autograd would still call into Python for this tensor in every step."""
    if not tensor._backward_hooks:
        tensor._backward_hooks = None


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def inside_autograd() -> bool:
    return torch._C._current_graph_task_id() != -1


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ignore_in_ddp(module: torch.nn.Module, names: set[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = sorted(names)  # type: ignore[assignment]


def ddp_in_forward() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()


def weights_of(ddp: DistributedDataParallel) -> list[torch.nn.Parameter]:
    """Those that it does not ignore."""
    return ddp._module_parameters


def is_joinable(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable


def changes_weights_in_step(ddp: DistributedDataParallel) -> bool:
    """Before backward has returned."""
    in_backward = any(hasattr(own, "_in_backward_optimizers") for own in ddp.module.parameters())
    return in_backward or ddp.mixed_precision is not None


def is_sharded(module: torch.nn.Module) -> bool:
    return is_a(module, "FSDPModule") or is_a(module, "FullyShardedDataParallel") or is_a(module, "DeepSpeedEngine")


def tensors_in_output(output: object) -> Iterable[torch.Tensor]:
    return torch.nn.parallel.distributed._find_tensors(output)


def has_users_gradient_hooks(weight: torch.Tensor) -> bool:
    hooks = [*(weight._backward_hooks or {}).values(), *(weight._post_accumulate_grad_hooks or {}).values()]
    return any(not str(getattr(getattr(own, "func", own), "__module__", "")).startswith("dplab.") for own in hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside backward. Callbacks run in order, and one may add another."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches_all_leaves() -> bool:
    return torch.autograd._is_checkpoint_valid()


def indices_of_lookup(node: Any) -> torch.Tensor | None:
    """Of an embedding's node. As they are packed: unpacking would make activation checkpointing recompute them."""
    indices = node._raw_saved_indices.data if node.name() == "EmbeddingBackward0" else None
    return indices if isinstance(indices, torch.Tensor) else None


def nbytes_of(tensor: torch.Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else tensor.nbytes


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """What tells its storage from others, even one that holds no data, and that storage's bytes."""
    storage = (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
    return storage._cdata, storage.nbytes()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sharded tensor, this rank's slice."""
    return getattr(tensor, "_local_tensor", tensor)


def name_of(operator: Any) -> str:
    return operator._schema.name.partition("::")[2]


def only_aliases(operator: Any) -> bool:
    """Whether it makes or changes a view, or has nothing to do with tensors."""
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) == "_unsafe_view"
    return is_view or operator.namespace == "profiler"


def written_by(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    given = dict(zip((own.name for own in operator._schema.arguments), arguments, strict=False)) | keywords
    return [given.get(own.name) for own in operator._schema.arguments if own.alias_info and own.alias_info.is_write]


def flash_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal)[0]


def masked_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def current_node_number() -> int:
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else -1


def cached_by_selective_checkpoints() -> list[torch.Tensor]:
    """Autograd does not know of them."""
    return [own.val for own in gc.get_objects() if type(own) is torch.utils.checkpoint._VersionWrapper]


def unseen_by_checkpoints[Hook](pack: Hook) -> Hook:
    """Selective checkpointing raises under a hook for saved tensors, unless its caller has said what to do with it."""
    vars(pack).update(_checkpoint_internal=True, _user_hooks=None)
    return pack


class _LoggerWithoutStatistics:
    def __init__(self, logger: Any) -> None:
        self._logger = logger  # the reducer holds it only weakly

    def set_runtime_stats_and_log(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)


def stop_logger_synchronising(ddp: DistributedDataParallel) -> None:
    """DDP's logger waits for the GPU in a wrapper's first 10 steps and every 100th.

    The lab makes a new wrapper for every bucket size, so it would otherwise measure mostly such steps.
    """
    ddp.logger = _LoggerWithoutStatistics(ddp.logger)  # type: ignore[assignment]
