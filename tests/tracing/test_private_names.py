"""Private names of torch and IPython that dplab relies on. A failure here says which one has changed."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from support import models
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dplab.recording.hooks import FRAMEWORK_CALLS
from dplab.tracing import patches, torch_private


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (dist.Reducer, "_rebuild_buckets _push_all_rebuilt_params _get_zeros_like_grad_buckets"),
        (dist.Logger, "set_runtime_stats_and_log"),
        (DistributedDataParallel, "_remove_autograd_hooks _build_params_for_reducer _get_ddp_logging_data"),
        (DistributedDataParallel, f"_check_reducer_finalized {torch_private.BUFFER_BROADCAST}"),
        (dist.ProcessGroup, f"_device_types _get_backend {' '.join(torch_private.COALESCING_METHODS)}"),
        (torch._C, "_dispatch_library _dispatch_get_computed_kernel_for_dispatch_key _current_autograd_node"),
        (torch._C._dynamo.eval_frame, "set_code_exec_strategy _FrameAction _FrameExecStrategy"),
        (torch._C._distributed_c10d, "_create_work_from_future"),
        (torch.nn.ReLU(), "_wrapped_call_impl _call_impl _compiled_call_impl"),
        (torch.optim.Optimizer, "_patch_step_function"),
        (iter(torch.utils.data.DataLoader([0])), "_dataset _index_sampler _num_workers _persistent_workers"),
        (torch.ones(1, requires_grad=True).exp().grad_fn, f"{torch_private.SAVED_PREFIX}result"),
        (torch.Tensor, "_values _indices _base"),
        (torch.UntypedStorage, "_cdata"),
        (torch.ops.aten, "_scaled_dot_product_efficient_attention"),
        (torch.ops.aten, "_scaled_dot_product_flash_attention"),
        (torch.ops.aten.mm.default, "_schema"),
        (torch._C._autograd, "_get_sequence_nr"),
        (torch.ones(1, requires_grad=True).exp().grad_fn, "_sequence_nr"),
        (FSDPModule, "_get_fsdp_state"),
        (torch.utils.checkpoint, "_VersionWrapper"),
        (torch._C, "_current_graph_task_id"),
        (DTensor, "_local_tensor"),
        (torch.compile(torch.nn.ReLU()), "_orig_mod"),
        (ZMQInteractiveShell, "get_parent"),
        (CachingCompiler, "format_code_name"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_private_names_exist(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []


def test_the_frameworks_calls_exist():
    """In a process of its own, since these imports patch torch."""
    check = f"import pkgutil; [pkgutil.resolve_name(own) for own in {list(FRAMEWORK_CALLS)}]"
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_collective_of_a_process_group_is_patched():
    words = ("reduce", "gather", "scatter", "broadcast", "alltoall", "all_to_all", "send", "recv", "barrier")
    methods = {name for name in vars(dist.ProcessGroup) if any(word in name for word in words)}
    assert methods - patches._METHODS.keys() == set()


def test_dropping_a_hook_spares_the_users_own():
    hooked, unhooked, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    hooked.register_hook(seen.append)
    for tensor in (hooked, unhooked):
        tensor.register_hook(seen.append).remove()
        torch_private.drop_unused_hook(tensor)
        tensor.register_hook(seen.append)
    (hooked + unhooked).backward()
    assert len(seen) == 3


def test_a_ddps_own_settings_can_be_read(lab1):
    caps = {"bucket_cap_mb_list": [1, 3]}

    def read(rank, device):
        module = models.layers()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["0.bias"])
        plain = DistributedDataParallel(module)
        changed = DistributedDataParallel(models.layers(), broadcast_buffers=False, **caps)
        changed.register_comm_hook(None, default_hooks.fp16_compress_hook)
        options = [torch_private.options_of(ddp) for ddp in (plain, changed)]
        return *options, torch_private.ignored_by_ddp(module), torch_private.has_final_buckets(plain)

    plain, changed, ignored, final = lab1.call(read)[0]
    assert {name: value for name, value in plain.items() if value} == {"forward_sync_buffers": True}
    assert {name: value for name, value in changed.items() if value} == {"gradient_dtype": "fp16", **caps}
    assert (ignored, final) == ({"0.bias"}, False)
