"""A second installation of the graphopt that is being tested, be that a build tree or a wheel."""

import os
import shutil
import subprocess
from pathlib import Path

import torch

import graphopt

ORIGINAL = graphopt._cli.library_folder().parent
TORCH = Path(torch.__file__).parent


def install(folder):
    """Returns its prefix, which has been moved since it was installed."""
    inner = "."
    if (ORIGINAL / "CMakeCache.txt").exists():
        command = ["cmake", "--install", ORIGINAL, "--prefix", folder / "first"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    else:
        inner = "graphopt/native"
        shutil.copytree(ORIGINAL, folder / "first" / inner)
    return (folder / "first").rename(folder / "moved here") / inner


def environment_of(prefix):
    found_first = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CMAKE_PREFIX_PATH": str(prefix)}
    return os.environ | found_first | {"GRAPHOPT_TORCH": str(TORCH)}
