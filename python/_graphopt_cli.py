"""The `graphopt` command of a wheel. It stands outside the package, which imports PyTorch."""

import importlib.util
import os
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["setup"]:
        arguments.append(f"--python-headers={sysconfig.get_path('include')}")
    # This Python's torch need not lie beside graphopt, as with --system-site-packages.
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        os.environ.setdefault("GRAPHOPT_TORCH", str(Path(torch.origin).parent))
    executable = Path(__file__).parent / "graphopt" / "native" / "bin" / "graphopt"
    os.execv(executable, ["graphopt", *arguments])
