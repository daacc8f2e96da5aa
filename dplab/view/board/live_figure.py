"""A FigureWidget fit for streaming. Every use of a private name of Plotly is here."""

import copy
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
import traitlets


class LiveFigure(go.FigureWidget):
    # As a trait of the class: anywidget would otherwise keep every instance alive, to watch the file.
    _esm = traitlets.Unicode(str(go.FigureWidget._esm)).tag(sync=True)

    _config: dict[str, Any]

    def __init__(self, figure: dict[str, Any], on_painted: Callable[[], None]) -> None:
        self._writing = threading.RLock()
        super().__init__(figure)
        self._config = self._config | {"displaylogo": False, "responsive": True}
        self._keep_reloads_current()
        self._on_painted = on_painted
        self._painted_id = self._views_fitted = 0
        self._sent_at = 0.0
        self._sent_layout: dict[str, Any] = {}

    def _keep_reloads_current(self) -> None:
        # A reloaded page draws these. Plotly makes them copies at each display; the originals stay current.
        self._widget_data, self._widget_layout = self._data, self._layout

    def _repr_mimebundle_(self, *arguments: Any, **options: Any) -> Any:
        with self._writing:
            bundle = super()._repr_mimebundle_(*arguments, **options)
            self._keep_reloads_current()
        return bundle

    def set_state(self, sync_data: dict[str, Any]) -> None:
        # While ipywidgets handles a message it holds back all changes of the widget, and a frame would be lost.
        with self._writing:
            super().set_state(sync_data)

    def show_frame(self, traces: Sequence[Mapping[str, Any]], layout: Mapping[str, Any]) -> None:
        """One message, so that the browser never draws new bars under an old label.

        Layout is sent only where it changed, which leaves the user's zoom alone.
        """
        changed = {path: value for path, value in layout.items() if self._sent_layout.get(path) != value}
        self._sent_layout |= copy.deepcopy(changed)  # Plotly writes a zoom into the list that it was given
        by_column = {name: [trace[name] for trace in traces] for name in traces[0]}
        with self._writing:
            for own, columns in zip(self._data, traces, strict=True):
                own.update(columns)
            for path, value in changed.items():
                self._set_in(self._layout, path, value)
            if "height" in changed:
                changed |= self._size()
            self._send_update_msg(restyle_data=by_column, relayout_data=changed, trace_indexes=list(range(len(traces))))
        self._sent_at = time.monotonic()

    def _size(self) -> dict[str, Any]:
        # A height alone would also fix the width.
        return {"height": self._layout.get("height"), "width": None, "autosize": True}

    def busy_for_s(self, patience_s: float) -> float:
        """How much longer to wait for the browser to paint the last frame. Its answer may never come."""
        if self._painted_id >= self._last_trace_edit_id or not self.has_been_shown:
            return 0.0
        return max(self._sent_at + patience_s - time.monotonic(), 0.0)

    @property
    def has_been_shown(self) -> bool:
        return bool(self._painted_id or self._view_count)

    # Plotly's own handler would rewrite the traces from the kernel's thread, beside the painter's.
    @traitlets.observe("_js2py_traceDeltas")
    def _handler_js2py_traceDeltas(self, change: dict[str, Any]) -> None:
        if change["new"]:
            self._painted_id = change["new"]["trace_edit_id"]
            # A view may first be drawn outside the page, where it cannot know its width.
            if self._views_fitted != self._view_count:
                self._views_fitted = self._view_count
                self._send_relayout_msg(self._size())
            self._on_painted()
            self._js2py_traceDeltas = None  # or the same answer from another view would be no change

    def on_point_click(self, callback: Callable[[int, int], None]) -> None:
        """`callback(trace, point)`."""

        def clicked(change: dict[str, Any]) -> None:
            event = change["new"]
            if event and event["event_type"] == "plotly_click" and event["points"]["trace_indexes"]:
                callback(event["points"]["trace_indexes"][0], event["points"]["point_indexes"][0])

        self.observe(clicked, "_js2py_pointsCallback")

    def __repr__(self) -> str:
        return "LiveFigure()"
