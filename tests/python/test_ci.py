"""What a pipeline relies on: budgets, diagnostics, and ways to look inside."""

import contextlib
import json
import os
import pty
import subprocess
from pathlib import Path

import pytest
import torch

import graphopt
from cli import refusal, run, succeed

PAIR = Path(__file__).resolve().parents[2] / "examples/own_pass/scaled.ir"


@pytest.mark.parametrize("name", ["kernels", "fallbacks", "saved_bytes", "arena_bytes"])
def test_a_budget_holds_at_the_reported_figure_and_fails_below(tmp_path, name):
    graph, library, file = tmp_path / "in.json", tmp_path / "out.so", tmp_path / "report.json"
    x = torch.randn(8, 8, requires_grad=True)
    graphopt.export(lambda x: (x @ x).sin().sort().values.sum(), (x,), graph)
    report = json.loads(succeed(graph, "--emit=source", "-o", tmp_path / "out.cpp", "--report=-"))
    report["kernels"] = report["forward_kernels"] + report["backward_kernels"]
    figure = sum(report[name].values()) if name == "fallbacks" else report[name]
    message = refusal(1, graph, "-o", library, f"--budget={name}={figure - 1}", "--report", file)
    assert f"{name} is {figure}, over its budget of {figure - 1}" in message
    assert (file.exists(), library.exists()) == (True, False)
    succeed(graph, "-o", library, f"--budget={name}={figure}")


@pytest.mark.parametrize("budget", ["kernel=3", "kernels", "kernels=-1", "arena_bytes=3 bags"])
def test_a_malformed_budget_is_refused(tmp_path, budget):
    assert "budget" in refusal(2, PAIR, "-o", tmp_path / "out.so", "--budget", budget)


def test_the_bytes_depend_on_neither_the_folder_nor_the_cache(tmp_path):
    for name in ("a", "longer name"):
        (tmp_path / name).mkdir()
        environment = os.environ | {"GRAPHOPT_CACHE_DIR": str(tmp_path / name / "cache")}
        run("-", "-o", f"{name}.so", input=PAIR.read_text(), cwd=tmp_path / name, env=environment)
    first, second = (file.read_bytes() for file in tmp_path.glob("*/*.so"))
    assert first == second


@pytest.mark.parametrize(
    ("name", "text", "flags", "start"),
    [
        ("a.ir", "argument %x: f32[2]\n%y = aten.tahn(%x)", [], "a.ir:2"),
        ("a.json", '{"format": "graphopt",\n\n"version": }', [], "a.json:3"),
        ("a.rules", "rule r(x):\n    match tanh(x\n", [PAIR, "--rules"], "a.rules:"),
        ("a.target", "target t\nnative tahn", [PAIR, "--target"], "a.target:2:8"),
    ],
)
def test_a_diagnostic_starts_with_its_place(tmp_path, name, text, flags, start):
    (tmp_path / name).write_text(text)
    message = run(*flags, name, "-o", "out.so", cwd=tmp_path).stderr
    assert message.startswith(start)
    assert ": error: " in message.splitlines()[0]
    assert "\033" not in message


def on_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
    process = subprocess.Popen(["graphopt", *arguments], stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    process.wait()
    os.close(ours)
    return shown.decode()


def test_only_a_terminal_gets_colour_and_progress(tmp_path):
    assert "\033[1;31merror:" in on_terminal("absent.json", "-o", "out.so")
    assert "\033[1" not in on_terminal("absent.json", "-o", "out.so", NO_COLOR="1")
    # Kernels that an earlier test has cached would leave nothing to build.
    cold = {"GRAPHOPT_CACHE_DIR": str(tmp_path / "cache")}
    assert "build [###" in on_terminal(PAIR, "-o", tmp_path / "out.so", **cold)
    assert run(PAIR, "-o", tmp_path / "out.so").stderr == ""


def test_a_dump_is_the_graph_after_that_pass(tmp_path):
    dump = run(PAIR, "-o", tmp_path / "out.so", "--dump-after=partition").stderr
    assert dump.startswith("# after partition\n")
    assert run("-", "-o", tmp_path / "again.so", input=dump).returncode == 0
    assert "there are read, differentiate, rewrite" in refusal(
        2, PAIR, "-o", "-", "--dump-after=polish"
    )


def test_graphviz_draws_the_dot_output():
    dot = succeed(PAIR, "--emit=dot", "-o", "-")
    picture = subprocess.check_output(["dot", "-Tsvg"], input=dot, text=True)
    assert all(word in picture for word in ("forward", "backward", "tanh_backward", "f32[8, 64]"))


def test_a_graph_and_its_library_are_described_alike(tmp_path):
    graph, library = tmp_path / "in.json", tmp_path / "out.so"
    x = torch.randn(6, 8, requires_grad=True)
    graphopt.export(lambda x: x.sort().values.view(2, -1, 8), (x,), graph, ({0: "n"},))
    succeed(graph, "-o", library)
    described = [json.loads(run("inspect", file, "--json").stdout) for file in (graph, library)]
    for description in described:
        assert description["inputs"][0]["type"] == "f32[n, 8]"
        assert description["outputs"][0]["type"].startswith("f32[2, n//2, 8]")
        assert [tensor["type"] for tensor in description["saved"]] == ["i64[n, 8]"]
        assert "n >= 2" in description["guards"]
        assert description["fallbacks"] == ["aten.sort"]
    assert "libgraphopt_torch.so" in described[1]["needs"]
    assert "libtorch  aten.sort" in run("inspect", library).stdout


def test_a_damaged_library_is_refused(tmp_path):
    succeed(PAIR, "-o", tmp_path / "out.so")
    whole = (tmp_path / "out.so").read_bytes()
    for length in (5, 70, len(whole) // 2):
        (tmp_path / "cut.so").write_bytes(whole[:length])
        assert "cut.so: error:" in refusal(2, "inspect", tmp_path / "cut.so")
