"""Signals, the temporary folder, and unloading a library."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import graphopt
from cli import run, succeed
from mounts import run_with_mount

ROOT = Path(__file__).resolve().parents[2]
PAIR = ROOT / "examples/own_pass/scaled.ir"

# As g++ does, it makes a temporary file, and starts a program to which it passes no signal on.
STUCK_COMPILER = """#!/bin/sh
case "$*" in *-###*) exit 0;; esac
mktemp
sh -c 'echo $PPID $$ >> "$STARTED"; exec sleep 600'
exit 1
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("tmp")


def with_own_temporary_folder():
    tmp = Path("tmp").absolute()
    return os.environ | {"TMPDIR": str(tmp), "TORCHINDUCTOR_CACHE_DIR": str(tmp.with_name("torch"))}


def start_until_stuck(command, ignored=None):
    Path("compiler").write_text(STUCK_COMPILER)
    Path("compiler").chmod(0o755)
    started = Path("started").absolute()
    started.touch()
    variables = {"GRAPHOPT_CXX": str(Path("compiler").absolute()), "STARTED": str(started)}

    def set_signals():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number == ignored else signal.SIG_DFL)

    process = subprocess.Popen(
        command,
        env=with_own_temporary_folder() | variables,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=set_signals,
    )
    while not started.read_text():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_ends_cleanly(process, number):
    complaint = process.communicate(timeout=120)[1]
    assert process.returncode == -number
    assert b"error:" not in complaint
    assert os.listdir("tmp") == []
    deadline = time.monotonic() + 60
    while any(map(is_running, Path("started").read_text().split())):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_compilers_and_leaves_no_file(number, send):
    Path("out.so").write_text("old")
    process = start_until_stuck(["graphopt", PAIR, "-o", "out.so"])
    send(process.pid, number)
    assert_ends_cleanly(process, number)
    assert Path("out.so").read_text() == "old"
    assert sorted(os.listdir()) == ["compiler", "out.so", "started", "tmp"]


def test_a_signal_that_was_ignored_stays_so():
    process = start_until_stuck(["graphopt", PAIR, "-o", "out.so"], ignored=signal.SIGHUP)
    status = Path(f"/proc/{process.pid}/status").read_text()
    process.terminate()
    assert_ends_cleanly(process, signal.SIGTERM)
    assert int(status.partition("SigIgn:")[2].split()[0], 16) & 1 << (signal.SIGHUP - 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_python_stops_the_backends_compilers(number):
    program = "import torch, graphopt\n"
    program += "torch.compile(lambda x: x.sin(), backend='graphopt')(torch.ones(3))"
    process = start_until_stuck([sys.executable, "-c", program])
    process.send_signal(number)
    assert_ends_cleanly(process, number)


# The first has no room for a source file, and the second none for the linker's output.
@pytest.mark.parametrize("size", ["4k", "160k"])
def test_a_full_temporary_folder_is_named(size):
    mount, command = f"-t tmpfs -o size={size} none tmp", ["graphopt", PAIR, "-o", "out.so"]
    result = run_with_mount(mount, command, env=with_own_temporary_folder())
    assert result.returncode == 4
    assert f"the temporary folder {Path('tmp').absolute()} is full" in result.stderr
    assert "TMPDIR" in result.stderr


def test_a_missing_temporary_folder_is_named():
    result = run(PAIR, "-o", "out.so", env=os.environ | {"TMPDIR": "absent"})
    assert result.returncode == 4
    assert "the temporary folder absent cannot be used" in result.stderr


def test_a_noexec_temporary_folder_compiles_and_is_named_when_code_must_run():
    mount, command = "-t tmpfs -o noexec none tmp", ["graphopt", PAIR, "-o", "out.so"]
    assert run_with_mount(mount, command, env=with_own_temporary_folder()).returncode == 0
    result = run_with_mount(mount, [*command, "--verify"], env=with_own_temporary_folder())
    assert (result.returncode, "is mounted noexec" in result.stderr) == (4, True)


@pytest.mark.parametrize(("option", "fault"), [("noexec", "mounted noexec"), ("size=8k", "full")])
def test_load_names_a_temporary_folder_that_it_cannot_use(option, fault):
    succeed(PAIR, "-o", "out.so")
    command = [sys.executable, "-c", "import graphopt; graphopt.load('out.so')"]
    mount = f"-t tmpfs -o {option} none tmp"
    result = run_with_mount(mount, command, env=with_own_temporary_folder())
    assert f"Error: the temporary folder {Path('tmp').absolute()} is {fault}" in result.stderr


def test_a_library_can_be_unloaded_after_a_threaded_call():
    # A product would bring in oneDNN, which is never unloaded and so holds on to OpenMP.
    graphopt.export(lambda x: x.tanh().erf(), (torch.ones(256, 256),), "in.json")
    succeed("in.json", "-o", "out.so")
    # conda gives the name libgomp.so.1 to LLVM's OpenMP, which does not have the fault.
    gnu = subprocess.check_output(["/usr/bin/cc", "-print-file-name=libgomp.so.1"], text=True)
    headers = [f"-I{graphopt._cli.library_folder()}/graphopt/include"]
    subprocess.run(
        ["/usr/bin/cc", Path(__file__).with_name("unload.c"), *headers, "-o", "unload"], check=True
    )
    variables = {"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "active"}
    subprocess.run(["./unload", gnu.strip(), "./out.so"], env=variables, check=True)
