"""Private names of torch and Plotly that dplab relies on. A failure here says which one has changed."""

import plotly.graph_objects as go
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (dist.Reducer, "_rebuild_buckets _push_all_rebuilt_params _update_process_group _get_zeros_like_grad_buckets"),
        (dist.Logger, "set_runtime_stats_and_log"),
        (DistributedDataParallel, "_remove_autograd_hooks _build_params_for_reducer _get_ddp_logging_data"),
        (torch.Tensor, "_values _indices _base"),
        (torch.UntypedStorage, "_cdata"),
        (torch.ops.aten, "_scaled_dot_product_efficient_attention"),
        (torch._C, "_current_graph_task_id"),
        (DTensor, "_local_tensor"),
        (torch.compile(torch.nn.ReLU()), "_orig_mod"),
        (
            go.FigureWidget(),
            "_esm _config _data _layout _widget_data _widget_layout _set_in _send_update_msg _send_relayout_msg "
            "_last_trace_edit_id _view_count _js2py_traceDeltas _js2py_layoutDelta _js2py_pointsCallback "
            "_handler_js2py_traceDeltas _handler_js2py_layoutDelta",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_private_names_exist(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []
