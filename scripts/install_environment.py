"""Installs conda-forge packages on a machine that has Python but no conda tool.

usage: install_environment.py PREFIX SPEC...
"""

import asyncio
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile

RATTLER = "py-rattler>=0.15,<1"


def find_pip(scratch: str) -> list[str]:
    """Distributions leave out pip, venv or ensurepip in any combination."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if importlib.util.find_spec("ensurepip"):
        subprocess.run([sys.executable, "-m", "venv", f"{scratch}/venv"], check=True)
        return [f"{scratch}/venv/bin/python", "-m", "pip"]
    sys.exit("error: this Python has neither pip nor ensurepip; install one, or micromamba")


async def install(prefix: str, specs: list[str]) -> None:
    rattler = importlib.import_module("rattler")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def main() -> None:
    prefix, *specs = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        packages = os.path.join(scratch, "packages")
        pip_install = [*find_pip(scratch), "install", "--quiet", "--only-binary=:all:"]
        subprocess.run([*pip_install, "--target", packages, RATTLER], check=True)
        sys.path.insert(0, packages)
        asyncio.run(install(prefix, specs))


if __name__ == "__main__":
    main()
