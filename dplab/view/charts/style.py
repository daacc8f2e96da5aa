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
LINE_PX = 17
TOOLBAR_PX = 26
LETTERS_IN_LINE = 118  # what fits a notebook's output in a window of 1280 px, beside the file browser
_PAGE_INK = '<span style="fill:currentColor">'
TICKS_IN_PAGE_INK = {"tickprefix": _PAGE_INK, "ticksuffix": "</span>"}
AXIS = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False}

_LAYOUT = {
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
}
plotly_template = {
    "layout": _LAYOUT
    | {
        "colorway": SERIES,
        "title": {"x": 0, "font": {"size": 14}},
        "margin": {"t": 44, "b": 20, "r": 20},
        **dict.fromkeys(("xaxis", "yaxis"), AXIS | {"automargin": True}),
    }
}
"""dplab's style, as `template=` for charts of your own."""


def layout(**own: Any) -> dict[str, Any]:
    return _LAYOUT | {"template": {}} | own


def headed(lines: list[str], *, height: int, below: int = 45, left: int = 60, **own: Any) -> dict[str, Any]:
    """The layout of a chart under the lines of a `heading`. `below` and `left` are its margins."""
    top = TOOLBAR_PX + LINE_PX * len(lines) + 8
    legend = {"orientation": "h", "y": -62 / (height - below), "yanchor": "top"}
    place = {"margin": {"l": left, "r": 12, "t": top, "b": below}, "height": height + top - 50, "legend": legend}
    return layout(annotations=[caption(lines, xshift=-left, yshift=4)], **place | own)


def axis(title: str, **own: Any) -> dict[str, Any]:
    return AXIS | {"title": {"text": in_page_ink(title), "standoff": 6, "font": {"size": 12}}} | own


def caption(lines: list[str], **own: Any) -> dict[str, Any]:
    """An annotation that starts at the chart's left edge."""
    place = {"x": 0, "xref": "paper", "xanchor": "left", "y": 1, "yref": "paper", "yanchor": "bottom"}
    return place | {"text": in_page_ink("<br>".join(lines)), "align": "left", "showarrow": False} | own


def in_page_ink(markup: str) -> str:
    """Plotly's colours cannot follow the page's theme, but a style inside its text can."""
    return f"{_PAGE_INK}{markup}</span>"


def heading(title: str, beside: str, below: str) -> list[str]:
    """Lines of markup for three plain texts. Plotly cuts off what does not fit, so they are wrapped here."""
    bold_letters = LETTERS_IN_LINE * 7 // 8
    *first, last = (f"<b>{line}</b>" for line in wrapped([title], bold_letters) or [""])
    if not beside or len(title) * 8 // 7 + len(beside) + 3 > LETTERS_IN_LINE:
        return [*first, last, *wrapped([beside, below])]
    return [f"{last} · {plain(beside)}", *wrapped([below])]


def plain(text: object) -> str:
    """Users' text as Plotly will show it literally: it reads tags as markup, and $...$ as TeX."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")


def wrapped(sentences: list[str], width: int = LETTERS_IN_LINE) -> list[str]:
    return [plain(line) for sentence in sentences for line in textwrap.wrap(sentence, width)]
