"""The CUDA target's kernels and runtime, run on the emulation in tests/cuda, under ASan."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from machines import emulation_environment

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulation is for x86")


def python(script, *arguments, environment=os.environ):
    search_path = ":".join([f"{ROOT}", f"{ROOT}/benchmarks", *sys.path])
    command = [sys.executable, ROOT / "tests/cuda" / script, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=environment | {"PYTHONPATH": search_path}, **options)


def test_the_libraries_agree_with_eager(tmp_path):
    """The vision models take long to compile, so only one of them is symbolic too."""
    cases = "^(?!workload (mobilenet|vit) symbolic)"
    result = python("prepare.py", tmp_path, cases, "--programs=40", "--emulated")
    assert result.returncode == 0, result.stdout[-6000:]
    assert result.stdout.count("\npassed ") > 85


@pytest.mark.parametrize(
    ("function", "barrier", "case"),
    [
        ("reduce_row", 1, "softmax of 1000$"),
        ("reduce_column", 2, "columns$"),
        pytest.param("reduce_row", 2, "layer norm of 4100", marks=pytest.mark.slow),
        pytest.param("reduce_column", 1, "columns$", marks=pytest.mark.slow),
        pytest.param("scan_row", 1, "scans$", marks=pytest.mark.slow),
        pytest.param("scan_row", 2, "scans$", marks=pytest.mark.slow),
    ],
)
def test_a_missing_barrier_is_noticed(function, barrier, case, tmp_path):
    # The first barrier is followed by reads, and the second ends its block.
    choice = "{N;/\\n  }/" + ("!" if barrier == 1 else "") + "s/__syncthreads();//}"
    edit = f"/T {function}(T value/,/^}}/{{/__syncthreads/{choice}}}"
    environment = os.environ | {"EMULATION_EDIT": edit}
    result = python("prepare.py", tmp_path, case, "--emulated", environment=environment)
    assert "built 1 of 1" in result.stdout
    assert "0 of 1 passed" in result.stdout
    assert "not close" in result.stdout


def test_the_python_package_drives_a_gpus_library():
    result = python("package_checks.py", environment=emulation_environment())
    assert result.returncode == 0, result.stdout[-6000:]
