"""The dashboard's way to the browser. widget.js is its other end."""

import zlib
from collections.abc import Callable
from typing import Any, Self

import anywidget
import ipywidgets as w
import plotly
import traitlets
from plotly.offline import get_plotlyjs

from dplab.view.dashboard.frames import SCRIPT, STYLE, packed


class _Model(w.Widget):
    """State that has no view of its own."""

    _model_name = traitlets.Unicode("WidgetModel").tag(sync=True)


class _Library(_Model):
    """The installed plotly.js. It is sent unasked, since a kernel answers nothing while a cell runs."""

    version = traitlets.Unicode(plotly.__version__).tag(sync=True)
    code = traitlets.Bytes().tag(sync=True)
    _shared: Self | None = None

    @classmethod
    def shared(cls) -> Self:
        if not (cls._shared and cls._shared.comm):
            cls._shared = cls(code=zlib.compress(get_plotlyjs().encode(), 3))
        return cls._shared


class Channel(_Model):
    """Only the newest value of each part is kept, and a reloaded page or second view starts from those."""

    texts = traitlets.Bytes(packed({})).tag(sync=True)
    frame = traitlets.Bytes(packed(None)).tag(sync=True)
    predictions = traitlets.Bytes(packed(None)).tag(sync=True)
    trends = traitlets.Bytes(packed(None)).tag(sync=True)

    def __init__(self, on_message: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self.on_msg(lambda _, message, buffers: on_message(message))

    def publish(self, part: str, value: object) -> None:
        setattr(self, part, packed(value))


class Chart(anywidget.AnyWidget):
    _esm, _css = SCRIPT, STYLE
    model_ids = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, channel: Channel, slider: w.Widget) -> None:
        super().__init__(model_ids=[own.model_id for own in (channel, slider, _Library.shared())])
