"""Targets as files and as plugins, against eager."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from agreement import assert_agrees, leaf

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/vendor_target"

BASIC = """
target basic
native view, permute, expand, clone, full, arange, mm, add, sub, mul, div, neg, reciprocal, exp,
    log, erf, tanh, rsqrt, sum, amax, clamp, where, eq, ne, gt, le, gather, _to_copy, slice
"""

strides_seen = []


@torch.library.custom_op("target_test::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    strides_seen.append((a.stride(), b.stride()))
    return a @ b


@torch.library.custom_op("target_test::off_by_one", mutates_args=())
def off_by_one(x: torch.Tensor) -> torch.Tensor:
    return x.tanh() + 1


def run(*arguments):
    return subprocess.run(["graphopt", *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def target(tmp_path):
    def write(text):
        (tmp_path / "test.target").write_text(text)
        return tmp_path / "test.target"

    return write


@pytest.fixture
def emitted(tmp_path):
    """Compiles for a target, and returns how the CLI ended and the ops that it left."""

    def emit(model, args, target_file, *flags, **options):
        graphopt.export(model, args, tmp_path / "in.json", **options)
        arguments = ["-o", "-", "--emit", "json", "-q", "--target", target_file, *flags]
        result = run(tmp_path / "in.json", *arguments)
        document = json.loads(result.stdout or "{}")
        graphs = [document.get(phase) or {"nodes": []} for phase in ("forward", "backward")]
        return result, [node["op"].split(".")[1] for graph in graphs for node in graph["nodes"]]

    return emit


def classifier(x, w, b, labels):
    hidden = F.gelu(F.layer_norm(F.linear(x, w, b), (8,)))
    return F.cross_entropy(hidden.relu(), labels)


def activations(x):
    gates = F.silu(x) + F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.2) + x.sigmoid()
    return (gates + x.tanh()).masked_fill(x > 1, 0.5).t().unsqueeze(1), x.transpose(0, 1)


@pytest.mark.parametrize("function", [classifier, activations])
def test_a_target_of_basic_ops_gets_only_those(function, target, emitted, compiled):
    args = (leaf(4, 6), leaf(8, 6), leaf(8), torch.tensor([1, 7, 0, 3]))
    args = args if function is classifier else args[:1]
    result, ops = emitted(function, args, target(BASIC))
    assert result.returncode == 0, result.stderr
    assert ops
    assert set(ops) <= set(BASIC.replace(",", " ").split())
    library = compiled(function, args, "--target", target(BASIC), "--no-fallback")
    assert_agrees(function, graphopt.load(library), *args)


def test_decomposition_stops_at_the_calls_that_the_target_accepts(target, emitted):
    text = "target t extends cpu\nnative _softmax(self: f32[..., d]):\n  where d % 8 == 0"
    _, ops = emitted(
        lambda *xs: [x.softmax(-1) for x in xs],
        (torch.randn(2, 8), torch.randn(2, 7), torch.randn(2, 8).double()),
        target(text),
    )
    assert (ops.count("_softmax"), ops.count("exp")) == (1, 2)


def test_a_condition_on_a_symbolic_size_is_guarded(target, compiled):
    def softmax(x):
        return x.softmax(-1)

    text = "target t extends cpu\nnative softmax:\n  where self.size(-1) % 4 == 0"
    loaded = graphopt.load(compiled(softmax, (leaf(3, 8),), "--target", target(text), dynamic=True))
    assert_agrees(softmax, loaded, leaf(5, 12))
    with pytest.raises(RuntimeError, match=r"test\.target:3"):
        loaded(leaf(5, 6))


@pytest.mark.parametrize("kernel", ["target_test::product", "target_test::product(self, mat2)"])
def test_a_kernel_gets_the_layouts_that_it_asks_for(kernel, target, compiled):
    text = f"""
target t extends cpu
op target_test::product(Tensor a, Tensor b) -> Tensor:
    a: [m, k], b: [k, n] -> [m, n]
native mm:
    layout self = contiguous_format
    layout mat2 = [1, 0]
    kernel {kernel}
"""

    def function(a, b):
        return ((a[:, ::2] @ b).sin() @ b.t()).t()

    args = (leaf(3, 8), leaf(4, 5))
    strides_seen.clear()
    library = compiled(function, args, "--target", target(text))
    assert_agrees(function, graphopt.load(library), *args)
    assert len(strides_seen) == 6
    assert all(a[1] == 1 and b[0] == 1 for a, b in strides_seen)


def test_a_layout_is_kept_from_one_kernel_to_the_next(target, emitted, compiled):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1)).requires_grad_(False)
    text = """
target t
native clone
native convolution:
    layout input = channels_last
native relu:
    layout self = channels_last
"""
    x = torch.randn(2, 3, 5, 5)
    _, ops = emitted(model, (x,), target(text))
    assert ops == ["clone", "convolution", "relu", "convolution", "clone"]
    assert_agrees(model, graphopt.load(compiled(model, (x,), "--target", target(text)), model), x)


@pytest.mark.parametrize("head", ["target t", "target t extends cpu"])
def test_a_kernel_may_use_the_op_that_it_replaces(head, target, emitted):
    text = f"{head}\nnative exp:\n  kernel exp(self / 2) ** 2\n"
    text += "" if "cpu" in head else "native exp, div, pow"
    assert emitted(torch.exp, (torch.randn(3),), target(text))[1] == ["div", "exp", "pow"]


def test_every_op_without_a_way_down_is_listed(target, emitted):
    def function(x, w):
        return torch.addmm(w, x, w).softmax(-1).cumsum(0).cumsum(1).sin()

    text = "target t\nnative *:\n  dtype bf16\n"
    text += "native sin, add, expand, amax, sub, sum, mul, reciprocal"
    result, _ = emitted(function, (torch.randn(4, 4), torch.randn(4, 4)), target(text))
    assert result.returncode == 3
    assert [line.split(",")[0].strip() for line in result.stderr.splitlines()[1:-1]] == [
        "aten._softmax x1",
        "its pieces need aten.exp: an operand is f32",
        "aten.addmm x1",
        "its pieces need aten.mm: an operand is f32",
        "aten.cumsum x2",
    ]


def test_a_forbidden_op_is_decomposed_or_refused(target, emitted):
    text = "target t extends cpu\nforbid silu, sort"
    assert emitted(F.silu, (torch.randn(3),), target(text))[1] == ["sigmoid", "mul"]
    result, _ = emitted(lambda x: x.sort()[0], (torch.randn(3),), target(text))
    assert result.returncode == 3
    assert "aten.sort x1" in result.stderr
    assert "it is forbidden" in result.stderr


def test_verification_blames_a_wrong_kernel(target, emitted):
    text = "target t extends cpu\nnative tanh:\n  kernel sigmoid(self)"
    result, _ = emitted(torch.tanh, (torch.randn(8),), target(text), "--verify")
    assert result.returncode == 1
    assert "target 't' changes the results" in result.stderr


BAD_TARGETS = {
    "": (2, ":1:1: the file has no line 'target NAME'"),
    "native add": (2, ":1:1: expected 'target NAME'"),
    "version 2\ntarget t": (3, ":1:9: the file has version 2"),
    "target t extends gpu": (2, ":1:18: expected 'cpu'"),
    "target t\nforbid tahn": (2, ":2:8: unknown op 'aten.tahn'"),
    "target t\nnative tanh(x: f32)": (2, ":2:13: aten.tanh has no tensor named 'x'"),
    "target t\nnative tanh:\n  dtype real": (2, ":3:9: expected a dtype"),
    "target t\nnative tanh:\n  where n > 1": (2, ":3:9: 'n' is not defined"),
    "target t\nnative tanh:\n  layout self = [0, 0]": (2, ":3:17: a layout lists each dim once"),
    "target t\nnative add:\n  kernel acme::add": (2, ":3:3: a kernel serves one overload"),
    "target t\nnative tanh:\n  kernel acme::tanh(self)": (2, ":3:10: unknown op 'acme.tanh'"),
    "target t\nnative tanh:\n  kernel self.sum()": (2, "is f32[3], but the kernel gives f32[]"),
}


@pytest.mark.parametrize("text", BAD_TARGETS)
def test_a_bad_target_is_refused(text, target, tmp_path):
    graph = tmp_path / "in.ir"
    graph.write_text("argument %x: f32[3]\nforward:\n  %y = aten.tanh(%x)\n  output %y\n")
    result = run(graph, "-o", tmp_path / "out.so", "--target", target(text))
    status, message = BAD_TARGETS[text]
    assert result.returncode == status
    assert message.replace(": ", ": error: ", 1) in result.stderr


def test_the_cache_tells_targets_apart_by_their_contents(target):
    x = torch.randn(4)
    for lines, offset in (("", 0), ("native tanh:\n  kernel target_test::off_by_one", 1)):
        torch.compiler.reset()
        options = {"target": target(f"target t extends cpu\n{lines}")}
        fast = torch.compile(lambda x: x.tanh(), backend="graphopt", options=options)
        torch.testing.assert_close(fast(x), x.tanh() + offset)


def test_an_op_without_a_way_down_is_not_left_to_pytorch(target):
    options = {"target": target("target t extends cpu\nforbid sin")}
    with pytest.raises(Exception, match="no way down"):
        torch.compile(lambda x: x.sin(), backend="graphopt", options=options)(torch.randn(4))


@pytest.fixture(scope="module")
def acme(tmp_path_factory):
    """The example's libraries, built from a copy of it."""
    folder = tmp_path_factory.mktemp("acme")
    shutil.copytree(EXAMPLE, folder / "source")
    subprocess.run(["cmake", "-S", "source", "-B", ".", "-G", "Ninja"], cwd=folder, check=True)
    subprocess.run(["ninja"], cwd=folder, check=True)
    torch.ops.load_library(folder / "libacme_kernels.so")
    return folder


@pytest.mark.parametrize("file", ["libacme_target.so", "source/acme.target"])
def test_the_vendor_example_trains_on_its_kernels(file, acme, capsys):
    spec = importlib.util.spec_from_file_location("train", EXAMPLE / "train.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    example.main(str(acme / "libacme_kernels.so"), str(acme / file))
    assert "acme's kernels ran 80 times in 20 steps" in capsys.readouterr().out


def test_a_graph_in_pieces_is_put_together_for_the_target(acme, compiled):
    def upsample(x):
        return F.interpolate(x.sin(), scale_factor=2).cos()

    flags = ["--target", acme / "libacme_target.so", "--no-fallback"]
    loaded = graphopt.load(compiled(upsample, (leaf(2, 3, 4, 5),), *flags, dynamic=True))
    calls = torch.ops.acme.call_count()
    assert_agrees(upsample, loaded, leaf(2, 3, 4, 5))
    assert_agrees(upsample, loaded, leaf(3, 2, 7, 6))
    assert torch.ops.acme.call_count() == calls + 4


def test_capture_keeps_what_the_target_lists_and_the_rest_is_decomposed(target):
    def function(x, w):
        return F.linear(x, w).sum() + F.linear(x[0], w).sum()

    reports = []
    text = "target t extends cpu\nnative linear(input: [b, s, d])\nnative conv2d"
    options = {"target": target(text), "on_report": reports.append}
    fast = torch.compile(function, backend="graphopt", options=options)
    with pytest.warns(UserWarning, match="cannot keep 'aten.conv2d'"):
        assert_agrees(function, fast, leaf(2, 3, 4), leaf(5, 4))
    assert (reports[0]["native_ops"], reports[0]["fallbacks"]) == ({"aten.linear": 1}, {})
