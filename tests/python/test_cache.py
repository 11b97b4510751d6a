"""The CLI's cache of compiled kernels."""

import contextlib
import os
import subprocess

import pytest


def graph_of(ops):
    """One kernel for each op, since their sizes differ."""
    lines = []
    for n, op in enumerate(ops):
        lines += [f"argument %x{n}: f32[{5000 + n}]", f"%y{n} = aten.{op}(%x{n})", f"output %y{n}"]
    return "\n".join(lines)


@pytest.fixture
def build(tmp_path):
    def build_library(ops, **environment):
        (tmp_path / "in.ir").write_text(graph_of(ops))
        subprocess.run(
            ["graphopt", tmp_path / "in.ir", "-o", tmp_path / "out.so", "--quiet"],
            env={**os.environ, "GRAPHOPT_CACHE_DIR": str(tmp_path / "cache"), **environment},
            check=True,
        )
        return (tmp_path / "out.so").read_bytes()

    return build_library


def entries(tmp_path):
    return set(tmp_path.glob("cache/*/*.entry"))


def test_changing_one_kernel_rebuilds_little(build, tmp_path):
    ops = ["relu", "neg", "abs"] * 20  # Many more sizes of one op would share a kernel.
    build(ops)
    before = entries(tmp_path)
    build([*ops[:-1], "tanh"])
    assert len(entries(tmp_path) - before) <= len(before) / 2


def test_a_damaged_entry_is_rebuilt_to_the_same_bytes(build, tmp_path):
    first = build(["sin", "exp"])
    assert build(["sin", "exp"]) == first
    for entry in entries(tmp_path):
        content = bytearray(entry.read_bytes())
        content[-100] ^= 1
        entry.write_bytes(content)
    assert build(["sin", "exp"]) == first


def test_the_cache_is_bounded_and_private(build, tmp_path):
    build(["sin"])
    (folder,) = tmp_path.glob("cache/*")
    assert folder.stat().st_mode & 0o077 == 0
    (folder / "old").write_bytes(bytes(2 << 20))
    os.utime(folder / "old", (0, 0))
    build(["sin"], GRAPHOPT_CACHE_MIB="1")
    assert entries(tmp_path) == set(folder.iterdir()) != set()

    folder.chmod(0o777)
    before = entries(tmp_path)
    build(["cos"])
    assert entries(tmp_path) == before


def test_parallel_and_killed_builds_leave_whole_files(build, tmp_path):
    ops = ["sin", "exp", "tanh"] * 4
    expected = build(ops)
    command = ["graphopt", tmp_path / "in.ir", "-o", tmp_path / "out.so", "--quiet"]
    environment = {
        **os.environ,
        "GRAPHOPT_CACHE_DIR": str(tmp_path / "shared"),
        "TMPDIR": str(tmp_path),
    }
    for seconds in (0.02, 0.1, 0.3):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=environment, timeout=seconds, check=True)
        assert (tmp_path / "out.so").read_bytes() == expected
    builds = [subprocess.Popen(command, env=environment) for _ in range(4)]
    assert [each.wait() for each in builds] == [0] * 4
    assert (tmp_path / "out.so").read_bytes() == expected
