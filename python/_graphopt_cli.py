"""The `graphopt` command of a wheel. It stands outside the package, which imports PyTorch."""

import os
import sys
from pathlib import Path


def main() -> None:
    executable = Path(__file__).parent / "graphopt" / "native" / "bin" / "graphopt"
    os.execv(executable, ["graphopt", *sys.argv[1:]])
