"""What `cmake --install` gives, after it has been moved; and bundles."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphopt
from cli import refusal, succeed
from installation import ORIGINAL, environment_of, install

ROOT = Path(__file__).resolve().parents[2]
PAIR = ROOT / "examples/own_pass/scaled.ir"
RULE = "rule r(x):\n    match tanh(x)\n    replace sigmoid(x * 2) * 2 - 1\n"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


@pytest.fixture
def outside(prefix, tmp_path):
    """Runs a command that finds the installed graphopt, and returns what it prints."""
    environment = environment_of(prefix)

    def run(*command, **variables):
        options = {"cwd": tmp_path, "env": environment | variables, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, **options)
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run


def assert_is_scaled_tanh(library):
    x = torch.randn(8, 64, requires_grad=True)
    found, expected = graphopt.load(library)(x), (x / 4).tanh()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_the_installed_command_needs_nothing_from_the_build(outside, prefix, tmp_path):
    loaded = outside("graphopt", PAIR, "-o", "out.so", "--verify", LD_DEBUG="files")
    assert str(prefix) in loaded
    assert str(ORIGINAL) not in loaded
    assert_is_scaled_tanh(tmp_path / "out.so")


def test_a_project_links_the_library_and_adds_a_pass(outside, tmp_path):
    shutil.copytree(ROOT / "examples/own_pass", tmp_path / "source")
    outside("cmake", "-S", "source", "-B", "out", "-G", "Ninja")
    assert str(ORIGINAL) not in (tmp_path / "out/build.ninja").read_text()
    outside("ninja", "-C", "out")
    assert "reciprocals x2" in outside("out/own_pass", PAIR, "out.so")
    assert_is_scaled_tanh(tmp_path / "out.so")


def test_a_library_is_rebuilt_only_when_its_files_change(outside, tmp_path):
    (tmp_path / "my rules").write_text(RULE)
    (tmp_path / "a.target").write_text("target a extends cpu")
    (tmp_path / "main.c").write_text(
        '#include "graphopt/abi.h"\nint main(void) { return graphopt_entry()->input_count - 1; }'
    )
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user C)
        find_package(graphopt 0.1 REQUIRED)
        graphopt_add_library(model INPUT "{PAIR}" RULES "my rules" OPTIONS --target a.target)
        add_executable(main main.c)
        target_link_libraries(main PRIVATE model)""")
    outside("cmake", "-B", "out", "-G", "Ninja")
    assert "r x1" in outside("ninja", "-C", "out")
    outside("out/main")
    for changed in ("my rules", "a.target"):
        assert "no work to do" in outside("ninja", "-C", "out")
        (tmp_path / changed).touch()
        assert "r x1" in outside("ninja", "-C", "out")


def test_the_source_tree_can_be_a_subdirectory(outside, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        add_subdirectory("{ROOT}" graphopt)
        add_executable(own_pass "{ROOT}/examples/own_pass/main.cpp")
        target_link_libraries(own_pass PRIVATE graphopt::graphopt)
        graphopt_add_library(model INPUT "{PAIR}")""")
    outside("cmake", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={sys.prefix}")
    # Building all of it again would take minutes.
    steps = outside("ninja", "-C", "out", "-t", "commands", "own_pass", "model_compiled")
    assert all(part in steps for part in ("libgraphopt_runtime.a", "libgraphopt_torch.so"))
    assert "tests/" not in steps


@pytest.mark.parametrize(("onednn", "is_used"), [("3.3.9", False), ("3.4", True)])
def test_the_build_needs_no_network_no_pytorch_and_no_old_onednn(
    outside, tmp_path, onednn, is_used
):
    (tmp_path / "dnnl-config-version.cmake").write_text(f"""
        if({onednn} VERSION_GREATER_EQUAL PACKAGE_FIND_VERSION)
          set(PACKAGE_VERSION_COMPATIBLE TRUE)
        endif()""")
    (tmp_path / "dnnl-config.cmake").write_text(f"""
        set(DNNL_CPU_RUNTIME OMP)
        add_library(DNNL::dnnl SHARED IMPORTED)
        set_target_properties(DNNL::dnnl PROPERTIES IMPORTED_LOCATION {tmp_path}/libstand_in.so)""")
    (tmp_path / "libstand_in.so").touch()
    given = [f"-Ddnnl_DIR={tmp_path}", f"-DCMAKE_PREFIX_PATH={sys.prefix}"]
    given += [f"-DGRAPHOPT_DLPACK_HEADER={ORIGINAL}/lib/graphopt/include/dlpack/dlpack.h"]
    given += ["-DCMAKE_DISABLE_FIND_PACKAGE_Libtorch=ON", "-DFETCHCONTENT_FULLY_DISCONNECTED=ON"]
    assert "fetched" not in outside("cmake", "-S", ROOT, "-B", "out", "-G", "Ninja", *given)
    steps = outside("ninja", "-C", "out", "-t", "commands")
    assert "torch_cpu" not in steps
    assert (f'GRAPHOPT_ONEDNN_DIR=\\"{tmp_path}\\"' in steps) == is_used


def test_the_public_headers_need_only_the_standard_library(prefix):
    headers = [f"-include{header}" for header in (prefix / "include/graphopt").iterdir()]
    paths = [f"-I{prefix}/include", f"-I{prefix}/lib/graphopt/include"]
    command = [os.environ["CXX"], "-std=c++20", "-M", *paths, *headers, "-xc++", os.devnull]
    included = subprocess.check_output(command, text=True)
    assert "graphopt/sym.h" in included
    assert not [name for name in ("nlohmann", "/fmt/", "/ATen/", "/c10/") if name in included]


def test_a_bundle_trains_from_another_folder_with_no_environment(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/train_in_c/export.py", tmp_path / "mlp.json"])
    succeed(tmp_path / "mlp.json", "-o", tmp_path / "mlp.so", "--arch=portable")
    subprocess.run(["graphopt", "bundle", "mlp.so", "-o", "made"], cwd=tmp_path, check=True)
    folder = (tmp_path / "made").rename(tmp_path / "moved")
    source = ROOT / "examples/train_in_c/train.c"
    subprocess.run(["/usr/bin/cc", source, "-Iinclude", "-lm", "-o", "train"], cwd=folder)
    command = [folder / "train", folder / "mlp.so"]
    run = subprocess.run(command, cwd="/", env={"LD_DEBUG": "libs"}, capture_output=True, text=True)
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines()]
    assert losses[-1] < losses[0] / 10
    started = [line.split()[-1] for line in run.stderr.splitlines() if "calling init:" in line]
    others = {Path(file).name.split(".")[0] for file in started if not file.startswith(str(folder))}
    assert others <= {"ld-linux-x86-64", "libc", "libm", "libdl", "libpthread", "librt"}
    assert json.loads((folder / "graphopt-bundle.json").read_text())["arch"] == "portable"


def test_a_bundle_replaces_nothing(tmp_path):
    succeed(PAIR, "-o", tmp_path / "out.so")
    assert "exists already" in refusal(2, "bundle", tmp_path / "out.so", "-o", tmp_path)
    assert "not a library that graphopt" in refusal(2, "bundle", PAIR, "-o", tmp_path / "new")
    assert os.listdir(tmp_path) == ["out.so"]
