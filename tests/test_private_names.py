"""Private names of torch, Plotly and IPython that dplab relies on. A failure here says which one has changed."""

import threading

import plotly.graph_objects as go
import pytest
import torch
import torch.distributed as dist
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from support import models
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from dplab.view.board.live_figure import LiveFigure
from dplab.worker import torch_private
from dplab.worker.strategies.ddp import TAKES_CAP_LISTS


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
        (ZMQInteractiveShell, "get_parent"),
        (CachingCompiler, "format_code_name"),
        (
            go.FigureWidget(),
            "_esm _config _data _layout _widget_data _widget_layout _set_in _send_update_msg _send_relayout_msg "
            "_last_trace_edit_id _view_count _js2py_traceDeltas _js2py_pointsCallback _handler_js2py_traceDeltas",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_private_names_exist(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []


def test_each_collective_has_one_of_its_names():
    for old, new in torch_private.OLDER_GROUP_METHODS.items():
        assert {old, new} & vars(dist.ProcessGroup).keys()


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
    caps = {"bucket_cap_mb_list": [1, 3]} if TAKES_CAP_LISTS else {"bucket_cap_mb": 3}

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


class Page:
    """The messages between a LiveFigure and Plotly's code in the browser."""

    def __init__(self):
        self.figure = LiveFigure({"data": [{"type": "bar"}]}, lambda: None)
        self._sent = []
        self.figure._send = lambda message, buffers=None: self._sent.append(message)

    def frame(self):
        self.figure.show_frame([{"x": [1, 2]}], {"xaxis.range": [0, 200]})

    def received(self, trait):
        sent, self._sent[:] = self._sent[:], []
        return [message["state"][trait] for message in sent if message["state"].get(trait)]


def test_plotlys_browser_code_uses_the_names_that_we_expect():
    names = ("_js2py_traceDeltas", "trace_edit_id", "_js2py_pointsCallback", "event_type", "trace_indexes",
             "point_indexes", "_py2js_update", "_widget_data", "_widget_layout")  # fmt: skip
    code = Page().figure._esm
    assert [name for name in names if name not in code] == []


def test_a_frame_leaves_the_users_zoom_alone():
    page = Page()
    page.frame()
    (first,) = page.received("_py2js_update")
    assert (first["style_data"], first["layout_data"]) == ({"x": [[1, 2]]}, {"xaxis.range": [0, 200]})
    zoom = {"relayout_data": {"xaxis.range[0]": 50, "xaxis.range[1]": 80}, "source_view_id": "view"}
    page.figure.set_state({"_js2py_relayout": zoom})
    page.frame()
    assert [update["layout_data"] for update in page.received("_py2js_update")] == [{}]


def test_no_frame_is_lost_while_the_kernel_handles_a_message():
    page = Page()
    painter = threading.Thread(target=page.frame)

    def paint_meanwhile(proposal):
        painter.start()
        painter.join(0.1)
        return proposal["value"]

    page.figure._register_validator(lambda _, proposal: paint_meanwhile(proposal), ["_view_count"])
    page.figure.set_state({"_view_count": 1})
    painter.join()
    assert len(page.received("_py2js_update")) == 1


def test_each_view_is_fitted_and_a_reload_gets_the_latest_frame():
    page = Page()
    page.figure._repr_mimebundle_()
    page.frame()
    for views in (1, 2):
        page.figure.set_state({"_view_count": views})
        page.figure.set_state({"_js2py_traceDeltas": {"trace_deltas": [{}], "trace_edit_id": 1}})
        assert len(page.received("_py2js_relayout")) == 1
    assert page.figure.get_state("_widget_data")["_widget_data"][0]["x"] == [1, 2]
