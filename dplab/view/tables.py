"""HTML tables."""

import html
import re
from collections.abc import Iterable, Sequence

from dplab.timeline.timeline import Timeline
from dplab.units import format_bytes, plural
from dplab.view.charts.layers import numbered

_UNIT = re.compile(r"(?<=\d) (?=ms|[KMG]iB)")  # stays with its number


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (_UNIT.sub(chr(160), html.escape(str(cell))) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def bucket_details(run: Timeline, numbers: Sequence[int], *, expanded: bool) -> str:
    facts = run.facts
    inside = facts.members(numbers[0], numbers[-1])
    rows = [(p.title, " × ".join(map(str, p.shape)), p.dtype, format_bytes(p.nbytes)) for p in inside]
    size = f"{format_bytes(sum(facts.bucket_bytes()[numbers[0] : numbers[-1] + 1]))} in {plural(len(inside), 'tensor')}"
    listing = table(("parameter, in order of arrival", "shape", "dtype", "size"), rows)
    return f"<details{' open' * expanded}><summary>{numbered('Bucket', numbers)}: {size}</summary>{listing}</details>"
