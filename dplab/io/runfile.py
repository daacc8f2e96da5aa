"""The file format of saved runs and recordings; docs/format.md specifies it."""

import struct
import zlib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from dplab.io.atomic import write_atomically
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import KINDS, SPAN_ROW, STEP_ROW, Tables

MAGIC = b"\x89dplab\r\n"
VERSION = 1
PREAMBLE = MAGIC + struct.pack("<I", VERSION)
_FRAME = struct.Struct("<QI")  # length, CRC-32
_AGAIN = "Copy or save it again."


class About(msgspec.Struct, tag="about"):
    """A later one replaces an earlier one."""

    facts: RunMetadata
    # In one rank's file of a recording. Ranks that name the same clock need no alignment.
    rank: int | None = None
    clock: str = ""


class Rows(msgspec.Struct, tag="rows"):
    steps: bytes
    spans: bytes
    names: tuple[str, ...]  # appended to those of earlier frames


class End(msgspec.Struct, tag="end"):
    pass


_DECODER = msgspec.msgpack.Decoder(About | Rows | End)


def encode(frame: About | Rows | End) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def save(facts: RunMetadata, tables: Tables, path: str | PathLike[str]) -> None:
    frames: tuple[About, Rows, End] = (
        About(facts),
        Rows(tables.steps.tobytes(), tables.spans.tobytes(), tables.names),
        End(),
    )
    write_atomically(path, [PREAMBLE, *(encode(frame) for frame in frames)])


def is_run_file(path: Path) -> bool:
    with path.open("rb") as file:
        return MAGIC.startswith(file.read(len(MAGIC)))


class RunFile:
    """Reads a file that may still be growing. Nothing in it is ever executed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.about: About | None = None
        self.ended = False
        self.rows: list[Rows] = []
        self._names: list[str] = []
        self._offset = 0

    def problem(self, cause: str) -> ValueError:
        return ValueError(f"Cannot open {self.path}: {cause}")

    def read_on(self) -> bool:
        """Take in the whole frames that have been added. Whether there were any."""
        before = self._offset
        for frame in self._frames():
            if isinstance(frame, About):
                self.about = frame
            elif isinstance(frame, Rows):
                self.rows.append(frame)
                self._names += frame.names
            else:
                self.ended = True
        return self._offset > before

    def tables(self) -> Tables:
        try:
            steps = np.frombuffer(b"".join(rows.steps for rows in self.rows), STEP_ROW)
            spans = np.frombuffer(b"".join(rows.spans for rows in self.rows), SPAN_ROW)
        except ValueError:
            raise self.problem(f"it is damaged (rows of the wrong size). {_AGAIN}") from None
        if len(spans) and (spans["kind"].max() >= len(KINDS) or spans["name"].max() >= len(self._names)):
            raise self.problem(f"it is damaged (its parts do not fit together). {_AGAIN}")
        return Tables(steps, spans, tuple(self._names))

    def _frames(self) -> Iterator[About | Rows | End]:
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            if not self._offset:
                if size < len(PREAMBLE):
                    return
                self._check(file.read(len(PREAMBLE)))
                self._offset = len(PREAMBLE)
            file.seek(self._offset)
            while self._offset + _FRAME.size <= size:
                length, checksum = _FRAME.unpack(file.read(_FRAME.size))
                if self._offset + _FRAME.size + length > size:
                    return
                if zlib.crc32(body := file.read(length)) != checksum:
                    raise self.problem(f"it is damaged (wrong checksum). {_AGAIN}")
                try:
                    frame = _DECODER.decode(body)
                except (msgspec.DecodeError, RecursionError) as error:
                    raise self.problem(f"it is damaged ({error}). {_AGAIN}") from None
                self._offset += _FRAME.size + length
                yield frame

    def _check(self, preamble: bytes) -> None:
        if not preamble.startswith(MAGIC):
            raise self.problem("it is not a dplab run. Pass a file written by Timeline.save, copied as binary.")
        if (version := int.from_bytes(preamble[len(MAGIC) :], "little")) > VERSION:
            raise self.problem(
                f"it has the newer format {version}, and this dplab reads up to {VERSION}. Upgrade dplab."
            )
