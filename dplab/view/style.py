"""What all charts share."""

import html
import textwrap
from typing import Any

# Okabe and Ito's palette for colour-blind readers. Waits also differ from work by their pattern.
ORANGE, SKY, GREEN, YELLOW = "#E69F00", "#56B4E9", "#009E73", "#F0E442"
BLUE, VERMILION, PURPLE, GREY = "#0072B2", "#D55E00", "#CC79A7", "#999999"
SERIES = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, GREY)

# A chart cannot know the page's theme, so it has no background, and ink that reads on white and on black.
INK = "#777d85"
GRID = "rgba(128,128,128,0.2)"
CLEAR = "rgba(0,0,0,0)"
LANE_LABELS_PX = 124  # the Gantt chart's left margin, which the charts under it share
AXIS = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False}


def layout(**own: Any) -> dict[str, Any]:
    return {
        "template": {},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
        "hoverlabel": {"align": "left", "bgcolor": "white", "bordercolor": INK, "font": {"color": "black"}},
        "hovermode": "closest",
        "modebar": {
            "bgcolor": CLEAR,
            "color": INK,
            "activecolor": BLUE,
            "remove": ["select", "lasso", "autoscale", "zoomin", "zoomout"],
        },
    } | own


def headed(heading: str, *, height: int, below: int = 45, left: int = 60, **own: Any) -> dict[str, Any]:
    """The layout of a chart with a heading of two lines. `below` and `left` are its margins."""
    margin = {"l": left, "r": 12, "t": 50, "b": below}
    legend = {"orientation": "h", "y": -62 / (height - below), "yanchor": "top"}
    return layout(height=height, margin=margin, annotations=[caption(heading)], legend=legend, **own)


def axis(title: str, **own: Any) -> dict[str, Any]:
    return AXIS | {"title": {"text": title, "standoff": 6, "font": {"size": 12}}} | own


def caption(text: str, **own: Any) -> dict[str, Any]:
    """An annotation that starts at the chart's left edge."""
    place = {"x": 0, "xref": "paper", "xanchor": "left", "y": 1, "yref": "paper", "yanchor": "bottom"}
    return place | {"text": text, "align": "left", "showarrow": False} | own


def plain(text: object) -> str:
    """Users' text as Plotly will show it literally: it reads tags as markup, and $...$ as TeX."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")


def wrapped(sentences: list[str], width: int = 125) -> list[str]:
    return [plain(line) for sentence in sentences for line in textwrap.wrap(sentence, width)]
