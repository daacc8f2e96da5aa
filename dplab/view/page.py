"""What the offline pages share."""

import html
from collections.abc import Iterable
from os import PathLike

from plotly.offline import get_plotlyjs

from dplab.io.atomic import write_atomically

_STYLE = """
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif; }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word; }
td, th { padding: 2px 24px 2px 0; text-align: left; vertical-align: top; }
"""


def write_page(
    path: str | PathLike[str], title: str, style: str, body: Iterable[str], *, with_plotly: bool = True
) -> None:
    """`title` is plain text, and the rest is markup."""
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>',
        f"<style>{style}{_STYLE}</style>",
        f"<script>{get_plotlyjs()}</script>" if with_plotly else "",
        f"<h1>{html.escape(title)}</h1>",
        *body,
        "</html>",
    ]
    write_atomically(path, (part.encode() for part in page))
