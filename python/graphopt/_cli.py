"""Finds and runs the graphopt command."""

import functools
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from graphopt._errors import Error, UnsupportedError
from graphopt._files import memory_file

_EXIT_UNSUPPORTED = 3

# Where a wheel has the command and the C++ library.
cmake_prefix_path = str(Path(__file__).parent / "native")


def error_for_status(status: int, message: str) -> Error:
    return (UnsupportedError if status == _EXIT_UNSUPPORTED else Error)(message)


def run_cli(arguments: Sequence[object], inherited: Sequence[int] = ()) -> str:
    """Returns what it prints. It inherits the file descriptors in `inherited`."""
    with open(memory_file("printed"), encoding="utf-8", errors="replace") as printed:
        run_cli_into(printed.fileno(), arguments, inherited)
        printed.seek(0)
        return printed.read()


def run_cli_into(output: int, arguments: Sequence[object], inherited: Sequence[int] = ()) -> None:
    """What it prints goes to the file descriptor `output`. Its warnings become Python's."""
    with subprocess.Popen(
        [str(executable()), *map(str, arguments)],
        env={**os.environ, "GRAPHOPT_TORCH": str(Path(torch.__file__).parent)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        pass_fds=inherited,
        encoding="utf-8",
        errors="replace",
    ) as run:
        try:
            complaint = "".join(_without_progress(run.stderr or ())).strip()
            status = run.wait()
        except BaseException:
            # Unlike subprocess.run's SIGKILL, this lets it stop its compilers and remove its files.
            run.terminate()
            run.wait()
            raise
    if status != 0:
        raise error_for_status(status, complaint or f"graphopt ended with status {status}")
    if complaint:
        warnings.warn(f"graphopt: {complaint}", stacklevel=1)


def _without_progress(lines: Iterable[str]) -> Iterator[str]:
    """A build for PyTorch takes a while, so its lines are shown as they come."""
    for line in lines:
        if line.startswith("[graphopt] "):
            print(line, end="", file=sys.stderr, flush=True)
        else:
            yield line


@functools.cache
def executable() -> Path:
    """The one that came with the package, or else the one on PATH."""
    found = shutil.which("graphopt", path=Path(cmake_prefix_path, "bin")) or shutil.which(
        "graphopt"
    )
    if found is None:
        raise Error("the graphopt executable is not on PATH")
    return Path(found).resolve()


def library_folder() -> Path:
    return executable().parents[1] / "lib"
