"""Takes the place of graphopt/_native.py in a kit, whose machine has no graphopt command.

The extension must match that machine's PyTorch, so it is built there, once, with g++.
"""

import functools
import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

SOURCES = Path(__file__).resolve().parents[1] / "sources"


def build(output):
    print(f"building graphopt's extension for PyTorch {torch.__version__}", flush=True)
    package, draft = Path(torch.__file__).parent, output.with_suffix(f".{os.getpid()}")
    headers = [SOURCES, package / "include", sysconfig.get_path("include"), f"{sys.prefix}/include"]
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
    command += ["-fvisibility=hidden", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS"]
    command += [f"-isystem{folder}" for folder in headers]
    command += ["-xc++", "-", "-o", draft, f"-L{package}/lib"]
    command += ["-ltorch_python", "-ltorch_cpu", "-lc10"]
    unit = "".join(f'#include "{file}"\n' for file in sorted(SOURCES.glob("*.cpp")))
    output.parent.mkdir(exist_ok=True)
    subprocess.run(command, input=unit, text=True, check=True)
    draft.replace(output)


@functools.cache
def load():
    folder = SOURCES / f"built-{torch.__version__}-{sys.implementation.cache_tag}"
    if not (folder / "_graphopt.so").exists():
        build(folder / "_graphopt.so")
    sys.path.insert(0, str(folder))
    return importlib.import_module("_graphopt")


class LoadedOnFirstUse:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(load(), name)


extension = LoadedOnFirstUse()
