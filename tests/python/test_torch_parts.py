"""The parts that must match PyTorch are built when they are first needed, once."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cli import succeed
from installation import TORCH, environment_of, install

ROOT = Path(__file__).resolve().parents[2]
SORT = "argument %x: f32[3]\nforward:\n  %v, %i = aten.sort(%x)\n  output %v\n"
SORTS_FROM_C = r"""
#include <stdio.h>
#include "graphopt/abi.h"
#include "bridge/bridge.h"
int main() { puts(graphopt_torch_schema("aten.sort.default")); }
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An installation that has built nothing for PyTorch."""
    prefix = install(tmp_path_factory.mktemp("bare"))
    shutil.rmtree(prefix / "lib/graphopt/prebuilt", ignore_errors=True)
    return prefix


@pytest.fixture
def start(bare, tmp_path):
    """Starts the bare installation's command, with an empty cache."""
    (tmp_path / "sort.ir").write_text(SORT)
    environment = environment_of(bare) | {"GRAPHOPT_CACHE_DIR": str(tmp_path / "cache")}

    def start_command(*arguments, **variables):
        command = ["graphopt", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        variables = {name: str(value) for name, value in variables.items()}
        return subprocess.Popen(command, cwd=tmp_path, env=environment | variables, **pipes)

    yield start_command
    for kept in (bare / "lib/graphopt/built", bare.parents[1] / "graphopt.parts"):
        shutil.rmtree(kept, ignore_errors=True)


def finish(process, status=0):
    printed, _ = process.communicate()
    assert process.returncode == status, printed
    return printed


@pytest.fixture
def compiler(tmp_path):
    """A stand-in for g++ that makes a part at once, and notes each in the file `built`."""
    script = tmp_path / "g++"
    script.write_text(
        f'#!/bin/sh\n[ -e part.cpp ] || exit\necho >>"{tmp_path}/built"; echo >part.so\n'
    )
    script.chmod(0o755)
    (tmp_path / "built").touch()
    return script


def builds(tmp_path):
    return len((tmp_path / "built").read_text())


def another_torch(folder, version):
    """Only what graphopt reads to tell one PyTorch from another."""
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    (folder / "lib/libtorch_cpu.so").touch()
    header = folder / "include/torch/headeronly/version.h"
    header.parent.mkdir(parents=True, exist_ok=True)
    parts = zip(("MAJOR", "MINOR", "PATCH"), version.split("."), strict=True)
    header.write_text("".join(f"#define TORCH_VERSION_{name} {n}\n" for name, n in parts))
    return folder


def test_processes_that_start_together_build_the_bridge_once(start, bare, tmp_path):
    processes = [start("sort.ir", "-o", f"{n}.so", "--verify") for n in range(3)]
    printed = "".join(map(finish, processes))
    version = torch.__version__.partition("+")[0]
    assert printed.count(f"building the bridge to libtorch for PyTorch {version};") == 1
    assert printed.count("waiting for another process") == 2
    assert "[graphopt]" not in finish(start("sort.ir", "-o", "later.so", "--verify"))

    # A program that is neither Python nor the compiler reaches that same bridge.
    (tmp_path / "main.cpp").write_text(SORTS_FROM_C)
    flags = [f"-I{bare}/lib/graphopt/{folder}" for folder in ("include", "parts/src")]
    flags += [f"-L{bare}/lib", "-lgraphopt_torch", f"-Wl,-rpath,{bare}/lib"]
    subprocess.run([os.environ["CXX"], "main.cpp", *flags], cwd=tmp_path, check=True)
    environment = {"GRAPHOPT_CACHE_DIR": str(tmp_path / "cache"), "GRAPHOPT_TORCH": str(TORCH)}
    ran = subprocess.run([tmp_path / "a.out"], env=environment, capture_output=True, text=True)
    assert (ran.stdout.partition("(")[0], ran.stderr) == ("aten::sort", "")


def test_a_compiled_library_is_tied_to_no_libtorch(tmp_path):
    (tmp_path / "sort.ir").write_text(SORT)
    succeed(tmp_path / "sort.ir", "-o", tmp_path / "sort.so")
    needed = subprocess.check_output(["ldd", tmp_path / "sort.so"], text=True)
    assert "libgraphopt_torch.so" in needed
    assert not re.search("libtorch_cpu|libc10", needed)


def test_a_graph_of_built_in_ops_needs_no_pytorch(start, tmp_path):
    pair = ROOT / "examples/own_pass/scaled.ir"
    assert "[graphopt]" not in finish(start(pair, "-o", "out.so", GRAPHOPT_TORCH=tmp_path))
    printed = finish(start("sort.ir", "-o", "out.so", "--verify", GRAPHOPT_TORCH=tmp_path), 4)
    assert f"{tmp_path} does not hold lib/libtorch_cpu.so" in printed


def test_setup_says_what_it_found_and_serves_every_user(start, compiler, tmp_path):
    printed = finish(start("setup", GRAPHOPT_CXX=compiler))
    found = dict(line.split(None, 1) for line in printed.splitlines())
    assert {"torch", "g++", "oneDNN", "CUDA", "ready"} <= found.keys()
    assert found["torch"].startswith(torch.__version__.partition("+")[0])
    assert builds(tmp_path) == 2
    finish(start("setup", GRAPHOPT_CXX=compiler, GRAPHOPT_CACHE_DIR=tmp_path / "another's"))
    assert builds(tmp_path) == 2


def test_an_upgrade_of_pytorch_builds_the_parts_again(start, compiler, tmp_path):
    for version, total in (("2.12.0", 2), ("2.12.1", 4), ("2.12.0", 4)):
        folder = another_torch(tmp_path / "torch", version)
        printed = finish(start("setup", GRAPHOPT_CXX=compiler, GRAPHOPT_TORCH=folder))
        assert "warning" not in printed
        assert builds(tmp_path) == total


def test_an_upgrade_of_graphopt_builds_what_it_changed(start, bare, compiler, tmp_path):
    finish(start("setup", GRAPHOPT_CXX=compiler))
    with (bare / "lib/graphopt/parts/src/bridge/operands.h").open("a") as header:
        header.write("// changed\n")
    assert "building the bridge to libtorch for" in finish(start("setup", GRAPHOPT_CXX=compiler))
    assert builds(tmp_path) == 3


def test_the_command_tries_a_newer_pytorch_and_refuses_an_older(start, compiler, tmp_path):
    newer, older = (another_torch(tmp_path / v, v) for v in ("2.99.0", "2.10.0"))
    printed = finish(start("setup", GRAPHOPT_CXX=compiler, GRAPHOPT_TORCH=newer))
    assert "warning: PyTorch 2.99.0 is newer than 2.16" in printed
    printed = finish(start("setup", GRAPHOPT_CXX=compiler, GRAPHOPT_TORCH=older), 4)
    assert "needs PyTorch 2.11 or later" in printed


@pytest.mark.parametrize(
    ("version", "status", "message"),
    [
        ("2.10.0", 1, "needs PyTorch 2.11 or later, but 2.10.0 is installed"),
        ("2.99.0a0+git1", 0, "tried with PyTorch up to 2.16, and will attempt 2.99.0a0+git1"),
    ],
)
def test_the_package_tries_a_newer_pytorch_and_refuses_an_older(version, status, message):
    code = f"import torch._dynamo; torch.__version__ = '{version}'; import graphopt"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr


def test_a_failed_build_shows_the_compilers_words_and_is_not_kept(start, compiler, tmp_path):
    printed = finish(start("setup", GRAPHOPT_TORCH=another_torch(tmp_path / "torch", "2.99.0")), 4)
    assert "cannot build the bridge to libtorch for PyTorch 2.99.0" in printed
    assert "help: use PyTorch 2.16, or a newer graphopt" in printed
    finish(start("setup", GRAPHOPT_CXX=compiler, GRAPHOPT_TORCH=tmp_path / "torch"))
    assert builds(tmp_path) == 2
