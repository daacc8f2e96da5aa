"""The file format of a saved run; docs/format.md specifies it."""

import struct
import zlib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from dplab.core.atomic import write_atomically
from dplab.core.facts import Facts
from dplab.core.tables import KINDS, SPAN_ROW, STEP_ROW, Tables
from dplab.core.timeline import Timeline

MAGIC = b"\x89dplab\r\n"
VERSION = 1
_PREAMBLE = struct.Struct("<8sI")  # magic, version
_FRAME = struct.Struct("<QI")  # length, CRC-32


class _About(msgspec.Struct, tag="about"):
    facts: Facts


class _Rows(msgspec.Struct, tag="rows"):
    steps: bytes
    spans: bytes
    names: tuple[str, ...]


class _End(msgspec.Struct, tag="end"):
    pass


_Frame = _About | _Rows | _End


def save(timeline: Timeline, path: str | PathLike[str]) -> None:
    tables = timeline.tables
    frames = (_About(timeline.facts), _Rows(tables.steps.tobytes(), tables.spans.tobytes(), tables.names), _End())
    write_atomically(path, [_PREAMBLE.pack(MAGIC, VERSION), *(part for f in frames for part in _encode(f))])


def _encode(frame: _Frame) -> tuple[bytes, bytes]:
    body = msgspec.msgpack.encode(frame)
    return _FRAME.pack(len(body), zlib.crc32(body)), body


def load(path: str | PathLike[str]) -> Timeline:
    """Open a saved run. Nothing in the file is ever executed."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise ValueError(f"{path} is a folder; pass a file written by Timeline.save.")
    with source.open("rb") as file:
        try:
            return _assemble(list(_frames(file, source.stat().st_size)))
        except ValueError as error:
            raise ValueError(f"Cannot open {path}: {error}") from None


def _frames(file: BinaryIO, size: int) -> Iterator[_Frame]:
    def take(count: int) -> bytes:
        if file.tell() + count > size:
            raise ValueError("it is truncated. Copy or save it again.")
        return file.read(count)

    if size == 0:
        raise ValueError("it is empty. Copy or save it again.")
    if not MAGIC.startswith(file.read(len(MAGIC))):
        raise ValueError("it is not a dplab run. Pass a file written by Timeline.save, copied as binary.")
    file.seek(0)
    _, version = _PREAMBLE.unpack(take(_PREAMBLE.size))
    if version > VERSION:
        raise ValueError(f"it has the newer format {version}, and this dplab reads up to {VERSION}. Upgrade dplab.")
    decoder = msgspec.msgpack.Decoder(_Frame)
    while True:
        length, checksum = _FRAME.unpack(take(_FRAME.size))
        if zlib.crc32(body := take(length)) != checksum:
            raise ValueError("it is damaged (wrong checksum). Copy or save it again.")
        if isinstance(frame := decoder.decode(body), _End):
            return
        yield frame


def _assemble(frames: list[_Frame]) -> Timeline:
    match frames:
        case [_About(facts), _Rows(steps, spans, names)]:
            tables = Tables(np.frombuffer(steps, STEP_ROW), np.frombuffer(spans, SPAN_ROW), names)
            if len(tables.steps) and np.all(tables.spans["kind"] < len(KINDS)):
                return Timeline(facts, tables)
    raise ValueError("it is damaged (its parts do not fit together). Copy or save it again.")
