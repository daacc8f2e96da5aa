"""Sizes, times and dtypes as people read them."""

import math
from collections.abc import Sequence

MIB, GIB = 2**20, 2**30
# By the names that settings have for dtypes.
FULL_DTYPES: dict[str | None, str] = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
ITEM_BYTES: dict[str | None, int] = {"bf16": 2, "fp16": 2, "fp32": 4}


def format_bytes(nbytes: float) -> str:
    if math.isnan(nbytes):
        return "unknown"
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{format_number(nbytes / size)} {unit}"
    return f"{nbytes:.0f} B"


def format_number(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    if math.isnan(value):
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def format_ms(ms: float) -> str:
    return f"{format_number(ms)} ms"


def format_duration(ms: float) -> str:
    for unit, size, least in (("h", 3.6e6, 2), ("min", 6e4, 2), ("s", 1e3, 1)):
        if ms >= least * size:
            return f"{format_number(ms / size)} {unit}"
    return format_ms(ms)


def format_columns(rows: Sequence[Sequence[str]], gap: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(" " * gap).join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
