"""The command line: its outputs, and one clear message for each kind of bad input."""

import json
import math
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch

import graphopt
from cli import run


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    path = tmp_path_factory.mktemp("pair") / "in.json"
    graphopt.export(model, (torch.randn(3, 4),), path)
    return path


def edited(change):
    def edit(text):
        document = json.loads(text)
        change(document)
        return json.dumps(document)

    return edit


def last_node(document):
    return document["forward"]["nodes"][-1]


BAD_FILES = {
    "empty": (lambda text: "", 2, "the file is empty"),
    "cut short": (lambda text: text[:400], 2, "not valid JSON: parse error at line"),
    "another format": (lambda text: '{"nodes": []}', 2, "not a graph file"),
    "deeply nested": (lambda text: "[" * 100_000, 2, "nested more than"),
    "missing key": (edited(lambda d: last_node(d).pop("args")), 2, '"args" is missing'),
    "wrong kind": (edited(lambda d: d["forward"].update(nodes=3)), 2, '"nodes" must be an array'),
    "newer": (edited(lambda d: d.update(version=99)), 3, "format version 99"),
    "unknown op": (
        lambda text: text.replace("aten.tanh.", "aten.tahn."),
        2,
        "unknown op 'aten.tahn",
    ),
    "dangling": (
        edited(lambda d: last_node(d)["args"].__setitem__(0, "%ghost")),
        2,
        "'ghost' is not defined",
    ),
    "wrong type": (
        edited(lambda d: last_node(d)["results"][0]["type"].update(dtype="int64")),
        2,
        "recorded as i64[3, 2], but its arguments give f32[3, 2]",
    ),
    "saved count": (edited(lambda d: d["forward"]["saved"].pop()), 2, "but backward takes"),
    "saved type": (
        edited(lambda d: d["backward"]["saved"][0]["type"].update(dtype="float64")),
        2,
        "but backward takes it as f64",
    ),
    "tangent": (
        edited(lambda d: d["backward"]["tangents"][0].update(output=4)),
        2,
        "has 1 outputs",
    ),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_gets_one_message_and_spares_the_output(pair, tmp_path, fault):
    damage, status, message = BAD_FILES[fault]
    (tmp_path / "bad.json").write_text(damage(pair.read_text()))
    (tmp_path / "out.so").write_text("precious")
    result = run("bad.json", "-o", "out.so", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert re.match(r"bad.json(:\d+)*: error: ", result.stderr)
    assert result.stderr.count("error: ") == 1
    assert message in result.stderr
    assert (tmp_path / "out.so").read_text() == "precious"
    assert sorted(os.listdir(tmp_path)) == ["bad.json", "out.so"]


def test_usage_and_system_failures_have_their_statuses(pair, tmp_path):
    out = tmp_path / "out.so"
    assert run(pair).returncode == 2
    assert run(tmp_path / "absent.json", "-o", out).returncode == 2
    assert run(pair, "-o", pair).returncode == 2
    assert run(pair, "-o", out, "--arch", "abacus").returncode == 2
    assert run(pair, "-o", out, "--keep", "aten.tahn").returncode == 2
    assert run(pair, "-o", out, "--keep", "aten.addmm", "--no-fallback").returncode == 3
    assert run(pair, "-o", tmp_path / "absent/out.so").returncode == 4
    assert run(pair, "-o", out, env={**os.environ, "GRAPHOPT_CXX": "false"}).returncode == 4
    assert not out.exists()


def test_the_summary_names_what_libtorch_runs(pair, tmp_path):
    assert "libtorch   none" in run(pair, "-o", tmp_path / "out.so").stdout
    kept = run(pair, "-o", tmp_path / "out.so", "--keep", "aten.addmm")
    assert "libtorch   aten.addmm x2" in kept.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(pair, tmp_path, encoding):
    text = json.dumps(json.loads(pair.read_text()) | {"note": "é"}, indent="\t", sort_keys=True)
    marked = "\N{BYTE ORDER MARK}" + text.replace("\n", "\r\n")
    (tmp_path / "a copy.json").write_bytes(marked.encode(encoding))
    clean = run("-", "--emit", "ir", "-o", "-", input=pair.read_text()).stdout
    assert "aten.tanh" in clean
    copy = run(tmp_path / "a copy.json", "--emit", "ir", "-o", "-").stdout
    assert [line for line in copy.splitlines() if not line.startswith("metadata")] == [
        line for line in clean.splitlines() if not line.startswith("metadata")
    ]


@pytest.mark.parametrize("form", ["json", "ir"])
def test_an_emitted_graph_compiles_to_the_same_function(pair, tmp_path, form):
    run(pair, "--emit", form, "-o", tmp_path / "emitted")
    for source, library in ((pair, "a.so"), (tmp_path / "emitted", "b.so")):
        assert run(source, "-o", tmp_path / library).returncode == 0
    args = [torch.randn(*sizes) for sizes in ((5, 4), (5,), (2, 5), (2,), (3, 4))]
    assert torch.equal(*(graphopt.load(tmp_path / name)(*args) for name in ("a.so", "b.so")))


def test_the_same_input_gives_the_same_bytes(pair, tmp_path):
    for name in ("a.so", "b.so"):
        run(pair, "-o", tmp_path / name)
    assert (tmp_path / "a.so").read_bytes() == (tmp_path / "b.so").read_bytes()


def test_nan_and_infinity_may_be_written_as_python_does(tmp_path):
    def clipped(x):
        return x.nan_to_num(math.inf, -math.inf, math.nan)

    x = torch.tensor([math.nan, math.inf, -math.inf])
    graphopt.export(clipped, (x,), tmp_path / "in.json")
    document = json.loads((tmp_path / "in.json").read_text())
    last_node(document)["args"][1:] = [math.inf, {"float": -math.inf}, math.nan]
    assert run("-", "-o", tmp_path / "out.so", input=json.dumps(document)).returncode == 0
    torch.testing.assert_close(graphopt.load(tmp_path / "out.so")(x), clipped(x), equal_nan=True)


def test_names_stay_text(tmp_path):
    name = 'é世 "); #error */ \\\n??/\n`touch injected` $(touch injected) %s {} \\'
    graphopt.export(lambda x, at: x[at], (torch.ones(3), torch.tensor([0])), tmp_path / "in.json")
    document = json.loads((tmp_path / "in.json").read_text())
    document["forward"]["inputs"][0]["label"] = last_node(document)["source"] = name
    graph, library = tmp_path / "$(touch injected) é.json", tmp_path / "; touch injected,.so"
    graph.write_text(json.dumps(document))
    assert run(graph, "-o", library, "--report", "r.json", cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "r.json").read_text())["forward_nodes"] == 1
    assert not (tmp_path / "injected").exists()
    with pytest.raises(IndexError) as error:
        graphopt.load(library)(torch.ones(3), torch.tensor([3]))
    assert name in str(error.value)


def test_a_file_that_is_too_large_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("w") as sparse:
        sparse.truncate(3 << 30)
    result = run(tmp_path / "huge.json", "-o", tmp_path / "out.so")
    assert (result.returncode, "too large" in result.stderr) == (2, True)


def test_a_full_disk_spares_the_output(pair, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    (tmp_path / "out.json").write_text("precious")
    result = run(
        pair,
        "--emit=json",
        "-o",
        tmp_path / "out.json",
        preexec_fn=limit_files,
        restore_signals=False,
    )
    assert result.returncode == 4
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_a_long_chain_needs_no_deep_stack(tmp_path):
    lines = [f"%x{n + 1} = aten.{'neg' if n % 2 else 't'}(%x{n})" for n in range(50_000)]
    text = "\n".join(["argument %x0: f32[4, 4]", *lines, "output %x50000"])
    assert run("-", "-o", tmp_path / "out.so", input=text).returncode == 0
    x = torch.randn(4, 4)
    assert torch.equal(graphopt.load(tmp_path / "out.so")(x), x)


@pytest.mark.skipif(" xop " in Path("/proc/cpuinfo").read_text(), reason="this CPU has XOP")
def test_a_library_for_another_cpu_says_so_when_loaded(pair, tmp_path):
    library = tmp_path / "out.so"
    assert run(pair, "-o", library, "--arch=bdver2").returncode == 0
    with pytest.raises(graphopt.Error, match="which this CPU lacks"):
        graphopt.load(library)
