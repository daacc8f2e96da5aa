"""A link in a file: a saved calibration, the doctor's JSON, or the output of nccl-tests."""

import codecs
from os import PathLike
from pathlib import Path

import msgspec

from dplab.costs.link import Link
from dplab.io import nccl_tests
from dplab.io.atomic import write_atomically


class _Saved(msgspec.Struct):
    link: Link


def save(link: Link, path: str | PathLike[str]) -> None:
    write_atomically(path, [msgspec.json.format(msgspec.json.encode(_Saved(link))), b"\n"])


def load(path: str | PathLike[str]) -> Link:
    if not (file := Path(path).expanduser()).is_file() or file.stat().st_size > nccl_tests.LARGEST_FILE:
        raise ValueError(f"{path} is no link's file; save one with `dplab doctor --out FILE`, or name a preset.")
    if not (content := file.read_bytes().removeprefix(codecs.BOM_UTF8)).lstrip().startswith(b"{"):
        return nccl_tests.read_link(file)
    try:
        return msgspec.json.decode(content, type=_Saved).link
    except ValueError as error:
        raise ValueError(f"{path} holds no link ({error}); save it again with `dplab doctor --out FILE`.") from None
