"""Rows of earlier formats, as today's."""

import numpy as np

from dplab.timeline.tables import SPAN_ROW, STEP_ROW, Table

_STEP_ROW_1 = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("start_ms", "<f8"), ("end_ms", "<f8"), ("loss", "<f8"),
     ("samples", "<i8"), ("peak_bytes", "<i8"), ("batch_hash", "<u4"), ("weights_hash", "<u4")]
)  # fmt: skip
_SPAN_ROW_1 = np.dtype(
    [("rank", "<i4"), ("step", "<i4"), ("kind", "u1"), ("name", "<i4"), ("start_ms", "<f8"),
     ("end_ms", "<f8"), ("nbytes", "<i8"), ("bucket", "<i4"), ("order", "<i4")]
)  # fmt: skip


def _widened(old: Table, row: np.dtype, **added: int) -> bytes:
    new = np.zeros(len(old), row)
    new[list(old.dtype.names or ())] = old
    for name, value in added.items():
        new[name] = value
    return new.tobytes()


def from_format_1(steps: bytes, spans: bytes) -> tuple[bytes, bytes]:
    """It traced every step, and only collectives among all ranks. It kept no dtype or purpose."""
    return (
        _widened(np.frombuffer(steps, _STEP_ROW_1), STEP_ROW, traced=True),
        _widened(np.frombuffer(spans, _SPAN_ROW_1), SPAN_ROW, peer=-1),
    )
