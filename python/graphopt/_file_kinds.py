"""Reads a file of a known kind. The command line names any file of the wrong kind."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from graphopt._cli import run_cli
from graphopt._errors import Error

# How each kind of file starts.
SAFETENSORS = re.compile(rb"....\0\0\0\0\{", re.DOTALL)
LIBRARY = re.compile(rb"\x7fELF")


@contextlib.contextmanager
def open_kind(
    path: Path, kind: re.Pattern[bytes], expected: str, advice: str
) -> Iterator[BinaryIO]:
    """Opens the file, unless it is known to be of another kind than `kind`."""
    if path.is_dir():
        raise Error(f"cannot load {path}: it is a folder, not {expected}\n  help: {advice}")
    with path.open("rb") as file:
        if not kind.match(file.peek()) and (said := run_cli(["identify", path.absolute()])):
            found, _, own_help = said.rstrip().partition("\n")
            message = f"cannot load {path}: it is {found}, not {expected}"
            raise Error(f"{message}\n{own_help or f'  help: {advice}'}")
        yield file


def read_kind(path: Path, kind: re.Pattern[bytes], expected: str, advice: str) -> bytes:
    with open_kind(path, kind, expected, advice) as file:
        return file.read()
