"""What widget.js draws for one step, in a notebook and in an exported report."""

import zlib
from pathlib import Path
from typing import Any

import msgspec

from dplab.view.charts import gantt
from dplab.view.charts.gantt import Panel
from dplab.view.dashboard import texts

SCRIPT, STYLE = (Path(__file__).with_name(name).read_text("utf-8") for name in ("widget.js", "widget.css"))
Content = dict[str, Any]


def packed(value: object) -> bytes:
    """Frames shrink ten times, which a slow connection needs."""
    return zlib.compress(msgspec.json.encode(value, enc_hook=lambda array: array.tolist()), 3)


def content(
    panel: Panel, pinned: Panel | None, axis_ms: float, alone_ms: float | None, remark: str = "", notes: str = ""
) -> Content:
    """`alone_ms` is the predicted step on one rank. `remark` follows the words on what is drawn."""
    run, panels = panel.run, [panel, *filter(None, [pinned])]
    drawing = gantt.draw(panels, axis_ms)
    # An empty trace costs the browser as much as a small one.
    used = [number for number, trace in enumerate(drawing.figure["data"]) if trace["x"]]
    return {
        "figure": drawing.figure | {"data": [drawing.figure["data"][number] | _DIMMED for number in used]},
        "links": [drawing.links[number] for number in used],
        "cut": cut_of(panels),
        "length": max(map(gantt.length_ms, panels)),
        "drawn": texts.drawn(panel, remark),
        "readout": texts.readout(run.settings, run.facts),
        "tiles": texts.tiles(run, alone_ms, pinned.run if pinned else None),
        "legend": texts.legend(drawing.kinds),
        "notes": texts.paragraphs([texts.loss_and_memory(panel), *run.notes, notes]),
    }


def cut_of(panels: list[Panel]) -> str:
    """Equal for frames whose buckets are the same, so that what was lit or listed still holds."""
    return str(hash(tuple(panel.run.facts.buckets for panel in panels)))


_DIMMED = {"unselected": {"marker": {"opacity": 0.25}}}
