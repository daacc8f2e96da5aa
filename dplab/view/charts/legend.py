"""The kinds of bar in a Gantt chart: how each looks, and what its word means."""

from typing import Any, NamedTuple

from dplab.view.charts import style

_LETTER_PX, _GAP_PX = 6.5, 27


class Kind(NamedTuple):
    colour: str
    ink: str  # of its text
    meaning: str
    edge: str = ""
    pattern: dict[str, Any] | None = None

    def marker(self, *, dense: bool) -> dict[str, Any]:
        """On bars a few pixels wide, edges and patterns would hide the colour."""
        marker: dict[str, Any] = {"color": self.colour}
        if self.edge and not dense:
            marker["line"] = {"color": self.edge, "width": 0.6}
        if self.pattern and not dense:
            marker["pattern"] = self.pattern
        return marker

    @property
    def swatch(self) -> str:
        """As text. The stroke fills the gaps between stripes, where a dark page would show."""
        striped = self.pattern is _STRIPES
        ground = f";paint-order:stroke;stroke:{_STRIPES['bgcolor']};stroke-width:2px" * striped
        return f'<span style="fill:{self.colour};font-size:15px{ground}">{"▨" if striped else "■"}</span>'


_DARK = "rgba(60,60,60,0.75)"
_STRIPES = {"shape": "/", "fgcolor": style.VERMILION, "bgcolor": "#FBE3D5", "size": 6, "solidity": 0.45}
_DOTS = {"shape": ".", "fgcolor": "#6B6410", "bgcolor": style.YELLOW, "size": 5, "solidity": 0.12}
# In drawing order. One without a meaning is not in the legend.
KINDS = {
    "data": Kind(style.GREY, "black", "Fetching the batch. In a recording or trace, also the loop's own code."),
    "forward": Kind(style.SKY, "black", "Running the model and the loss."),
    "backward": Kind(style.BLUE, "white", "Computing gradients, from the last layer to the first."),
    "layers": Kind(style.BLUE, "white", "", "rgba(255,255,255,0.9)"),
    "copy-out": Kind(style.PURPLE, "black", "Copying the averaged gradients out of their buckets."),
    "optimizer": Kind(style.GREEN, "white", "Clipping, updating the weights, and clearing the gradients."),
    "evaluation": Kind("#B8DCC8", "black", "Running the model without training it. It is not part of the step time."),
    "checkpoint": Kind("#7B3FA0", "white", "Saving the model. It is not part of the step time."),
    "setup": Kind("#D5D5D5", "black", "The script's own code before the first step, and after the last."),
    "exposed": Kind(
        style.VERMILION,
        "black",
        "The rank computes nothing and waits for communication: time to win back.",
        "",
        _STRIPES,
    ),
    "queued": Kind("rgba(128,128,128,0.55)", "black", "A bucket is full, and waits for earlier ones to be sent."),
    "peer wait": Kind(
        style.YELLOW, "black", "This rank has joined a collective, and a slower one has not.", _DARK, _DOTS
    ),
    "other transfer": Kind("#EFCB85", "black", "Sending what is no gradient: weights, buffers or statistics.", _DARK),
    "transfer": Kind(
        style.ORANGE, "black", "Averaging a bucket of gradients over the ranks. It has the bucket's number.", _DARK
    ),
}


def annotations(names: list[str], *, left: int, below: int) -> list[dict[str, Any]]:
    """A row under the chart. Plotly's own legend cannot explain a word on hover."""
    row, x = [], float(-left)
    for name in names:
        kind = KINDS[name]
        if kind.meaning:
            place = {"y": 0, "yanchor": "top", "xshift": x, "yshift": -below}
            row.append(style.caption([f"{kind.swatch} {name}"], hovertext=kind.meaning, font={"size": 11}, **place))
            x += _LETTER_PX * len(name) + _GAP_PX
    return row
