"""Finds and runs the graphopt command."""

import functools
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path

from graphopt._errors import Error, UnsupportedError

_EXIT_UNSUPPORTED = 3

# Where a wheel has the command and the C++ library.
cmake_prefix_path = str(Path(__file__).parent / "native")


def run_cli(arguments: Sequence[object]) -> str:
    """Returns what it prints."""
    with subprocess.Popen(
        [str(executable()), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as run:
        try:
            printed, complaint = run.communicate()
        except BaseException:
            # Unlike subprocess.run's SIGKILL, this lets it stop its compilers and remove its files.
            run.terminate()
            run.wait()
            raise
    if run.returncode != 0:
        message = complaint.strip() or f"graphopt ended with status {run.returncode}"
        raise (UnsupportedError if run.returncode == _EXIT_UNSUPPORTED else Error)(message)
    if complaint:
        warnings.warn(f"graphopt: {complaint.strip()}", stacklevel=1)
    return printed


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
