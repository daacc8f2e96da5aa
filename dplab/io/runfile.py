"""The file format of saved runs and recordings; docs/format.md specifies it."""

import itertools
import struct
import zlib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from dplab.io.atomic import write_atomically
from dplab.io.migration import from_format_1
from dplab.timeline.metadata import RunMetadata
from dplab.timeline.tables import (
    ALL_RANKS,
    DTYPES,
    EVENT_ROW,
    EVENTS,
    KINDS,
    PURPOSES,
    SPAN_ROW,
    STEP_ROW,
    Group,
    Tables,
)

MAGIC = b"\x89dplab\r\n"
VERSION = 2
PREAMBLE = MAGIC + struct.pack("<I", VERSION)
_FRAME = struct.Struct("<QI")  # length, CRC-32
_AGAIN = "Copy or save it again."


class About(msgspec.Struct, tag="about"):
    """A later one replaces an earlier one."""

    facts: RunMetadata
    # In one rank's file of a recording. Ranks that name the same clock need no alignment.
    rank: int | None = None
    clock: str = ""
    recording: str = ""  # its name, which the files of its other ranks have too


class Rows(msgspec.Struct, tag="rows"):
    steps: bytes
    spans: bytes
    names: tuple[str, ...]  # appended to those of earlier frames
    groups: tuple[Group, ...] = ()  # likewise, after the default group
    events: bytes = b""
    replaces: bool = False  # its first step is the last one of the frame before, which has gone on since

    @classmethod
    def of(cls, tables: Tables, known_names: int = 0, known_groups: int = 1) -> Rows:
        names, groups = tables.names[known_names:], tables.groups[known_groups:]
        return cls(tables.steps.tobytes(), tables.spans.tobytes(), names, groups, tables.events.tobytes())

    def drop_last_step(self) -> None:
        last = np.frombuffer(self.steps, STEP_ROW)["step"][-1:]
        for name, row in (("steps", STEP_ROW), ("spans", SPAN_ROW), ("events", EVENT_ROW)):
            table = np.frombuffer(getattr(self, name), row)
            setattr(self, name, table[~np.isin(table["step"], last)].tobytes())


class End(msgspec.Struct, tag="end"):
    pass


_DECODER = msgspec.msgpack.Decoder(About | Rows | End)


def encode(frame: About | Rows | End) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def save(facts: RunMetadata, tables: Tables, path: str | PathLike[str]) -> None:
    frames: tuple[About, Rows, End] = (
        About(facts),
        Rows.of(tables),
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
        self.damage: ValueError | None = None
        """Why a recording could not be read beyond its intact frames."""
        self.written_at = 0.0
        self.rows: list[Rows] = []
        self._names: list[str] = []
        self._groups = [ALL_RANKS]
        self._version = VERSION
        self._offset = 0

    def problem(self, cause: str) -> ValueError:
        return ValueError(f"Cannot open {self.path}: {cause}")

    def read_on(self) -> bool:
        """Take in the whole frames that have been added. Whether there were any."""
        before, self.damage = self._offset, None
        try:
            self._take(self._frames())
        except ValueError as error:
            if not (self.about and self.about.rank is not None):
                raise
            self.damage = error
        return self._offset > before

    def read_first_frame(self) -> None:
        self._take(itertools.islice(self._frames(), 1))

    def _take(self, frames: Iterator[About | Rows | End]) -> None:
        for frame in frames:
            if isinstance(frame, About):
                self.about = frame
            elif isinstance(frame, Rows):
                if frame.replaces and self.rows:
                    self.rows[-1].drop_last_step()
                self.rows.append(frame)
                self._names += frame.names
                self._groups += frame.groups
            else:
                self.ended = True

    def keep_last(self, steps: int) -> None:
        """Forget the frames before those steps, but for the newest with a traced step."""
        counts = np.cumsum([len(rows.steps) // STEP_ROW.itemsize for rows in reversed(self.rows)])
        first = max(len(self.rows) - 1 - int(np.searchsorted(counts, steps)), 0)
        traced = (
            i for i in reversed(range(len(self.rows))) if np.frombuffer(self.rows[i].steps, STEP_ROW)["traced"].any()
        )
        newest = next(traced, first)
        self.rows = self.rows[newest : newest + (newest < first)] + self.rows[first:]

    def tables(self) -> Tables:
        try:
            steps = np.frombuffer(b"".join(rows.steps for rows in self.rows), STEP_ROW)
            spans = np.frombuffer(b"".join(rows.spans for rows in self.rows), SPAN_ROW)
            events = np.frombuffer(b"".join(rows.events for rows in self.rows), EVENT_ROW)
        except ValueError:
            raise self.problem(f"it is damaged (rows of the wrong size). {_AGAIN}") from None
        names, groups = tuple(self._names), tuple(self._groups)
        of_spans = {"kind": KINDS, "name": names, "group": groups, "dtype": DTYPES, "purpose": PURPOSES}
        listed = (spans, of_spans | {"site": ("", *names)}), (events, {"kind": EVENTS, "phase": KINDS, "name": names})
        if any((rows[column] >= len(values)).any() for rows, own in listed for column, values in own.items()):
            raise self.problem(f"it is damaged (its parts do not fit together). {_AGAIN}")
        return Tables(steps, spans, names, groups, events)

    def _frames(self) -> Iterator[About | Rows | End]:
        size, self.written_at = (status := self.path.stat()).st_size, status.st_mtime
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
                    if self._version == 1 and isinstance(frame, Rows):
                        frame.steps, frame.spans = from_format_1(frame.steps, frame.spans)
                except (ValueError, RecursionError) as error:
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
        self._version = version
