import copy
import inspect
import os
import stat
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from agreement import assert_agrees, leaf


def strictly(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="graphopt", dynamic=dynamic, options=options)


def test_a_plain_graph_is_one_native_autograd_node():
    assert strictly(nn.Linear(3, 2))(torch.randn(4, 3)).grad_fn.name() == "GraphoptBackward"


def test_symbolic_sizes_and_integers_compile_once():
    def function(x, n):
        return x.flatten().sin() * n / x.shape[0], x.shape[1] * n

    reports = []
    compiled = strictly(function, dynamic=True, on_report=reports.append)
    for sizes, n in [((3, 4), 5), ((6, 2), 7), ((9, 11), 2)]:
        assert_agrees(function, compiled, leaf(*sizes), n)
    assert len(reports) == 1


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "one that is yet to come"])
def test_any_mode_is_accepted(mode):
    compiled = torch.compile(nn.Linear(3, 2), backend="graphopt", mode=mode)
    assert compiled(torch.randn(4, 3)).grad_fn.name() == "GraphoptBackward"


def test_a_name_reaches_the_backend():
    if "name" not in inspect.signature(torch.compile).parameters:
        pytest.skip("this release's torch.compile takes no name")
    compiled = torch.compile(nn.Linear(3, 2), backend="graphopt", name="head")
    assert compiled(torch.randn(4, 3)).grad_fn.name() == "GraphoptBackward"


def test_the_compilers_errors_name_sizes_after_the_arguments(tmp_path):
    rules = tmp_path / "wrong.rules"
    rules.write_text("version 1\nrule wrong(x):\n    match sin(x)\n    replace sum(x)\n")
    compiled = strictly(lambda x, n: x.repeat(1, n).sin(), dynamic=True, rules=[rules])
    with pytest.raises(BackendCompilerFailed, match=r"f32\[x\.size\(0\), n\*x\.size\(1\)\]"):
        compiled(leaf(3, 4), 5)


def test_an_integer_argument_may_have_a_reserved_name():
    def function(x, max, größe):
        return x.repeat(max, größe)

    assert_agrees(function, strictly(function, dynamic=True), leaf(3, 4), 5, 2)


def test_a_float_that_changes_between_calls():
    def function(x, scale):
        return (x * scale).tanh()

    compiled = strictly(function)
    for scale in (0.5, 1.5, -2.0):
        assert_agrees(function, compiled, leaf(3), scale)


def test_a_mutation_that_autograd_sees():
    def inner(x):
        return x.sin_() * 2

    def through(function):
        def outer(x):
            y = x * 3
            return function(y) + y

        return outer

    assert_agrees(through(inner), through(strictly(inner)), leaf(4))


def test_a_mutation_of_inputs_that_overlap():
    def inner(a, b):
        a.add_(1)
        return a * b

    def through(function):
        return lambda x: function(x[:3], x[1:])

    assert_agrees(through(inner), through(torch.compile(inner, backend="graphopt")), torch.randn(4))


def test_grad_mode_changed_inside_the_graph():
    def function(x):
        with torch.enable_grad():
            return x.sin()

    x = leaf(3)
    with torch.no_grad():
        y = strictly(function)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_a_tensor_subclass():
    a, b = torch.randn(3), torch.randn(3)
    x = TwoTensor(a, b).requires_grad_()
    strictly(lambda x: x.sin())(x).backward(TwoTensor(torch.ones(3), torch.ones(3)))
    torch.testing.assert_close((x.grad.a, x.grad.b), (a.cos(), b.cos()))


def test_checkpointed_dropout_has_one_mask():
    x = torch.ones(100, requires_grad=True)
    y = strictly(lambda x: checkpoint(F.dropout, x, use_reentrant=False))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_autocast_and_buffers():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    reference, x = copy.deepcopy(model), torch.randn(16, 8)
    with torch.autocast("cpu"):
        found, expected = strictly(model)(x), reference(x)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0.01, rtol=0.01)


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, lambda x: x * torch.rand(()).floor(), (x.exp(),))


def test_an_unsupported_graph_is_left_to_pytorch_with_one_warning():
    compiled = torch.compile(branch, backend="graphopt")
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch.*cond") as caught:
        assert_agrees(branch, lambda x: compiled(x) + compiled(-x) * 0, leaf(3))
    assert sum("graphopt" in str(warning.message) for warning in caught) == 1


def test_without_fallback_an_unsupported_graph_is_an_error():
    with pytest.raises(BackendCompilerFailed, match="random numbers inside"):
        strictly(branch)(leaf(3))


def test_control_flow_is_never_handed_to_the_dispatcher():
    def function(x):
        return torch.cond(x.abs().sum() > 1, torch.sin, torch.cos, (x,))

    x = torch.randn(3, dtype=torch.complex64)
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch.*rare dtype"):
        assert_agrees(function, torch.compile(function, backend="graphopt"), x)


def test_an_op_left_to_libtorch():
    def function(x):
        return torch.linalg.matrix_exp(x + 1)

    assert_agrees(function, torch.compile(function, backend="graphopt"), torch.randn(2, 2))
    with pytest.raises(BackendCompilerFailed, match="linalg_matrix_exp"):
        strictly(function)(torch.randn(2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": []}, "no option 'rule'"),
        ({"rules": "a.rules"}, "takes a list"),
        ({"rules": ["missing.rules"]}, "missing.rules"),
        ({"keep": ["aten.gleu"]}, "no such op"),
        ({"fallback": "no"}, "True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        strictly(lambda x: x + 1, **options)(torch.ones(2))


def cached_libraries(folder):
    entries = folder.glob("*/*.entry")
    return [entry for entry in entries if entry.read_bytes().startswith(b"output 1 of")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Compiles a fixed function afresh, and returns the identity of each cache entry."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("GRAPHOPT_CACHE_DIR", str(folder))

    def compile_and_list(**options):
        torch.compiler.reset()
        reports = []
        assert strictly(lambda x: x + 1, on_report=reports.append, **options)(torch.ones(())) == 2
        assert len(reports) == 1
        return {entry: entry.stat().st_ino for entry in cached_libraries(folder)}

    return compile_and_list


def test_the_cache_is_private_reused_and_repaired(cache):
    first = cache()
    (entry,) = first
    assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
    assert cache() == first
    whole = entry.read_bytes()
    middle = len(whole) // 2
    for damaged in (whole[:middle], whole[:middle] + b"damage" + whole[middle + 6 :]):
        entry.write_bytes(damaged)
        assert cache().keys() == first.keys()
        assert entry.read_bytes() != damaged


def test_options_and_rule_contents_are_in_the_cache_key(cache, tmp_path):
    rules = tmp_path / "my rules"
    rules.write_text("# one\n")
    assert len(cache(rules=[rules])) == 1
    rules.write_text("# two\n")
    assert len(cache(rules=[rules])) == 2
    assert len(cache(rules=[rules], fallback=True)) == 3
    assert len(cache(rules=[rules], keep=["aten.gelu"])) == 4


def test_a_bad_rule_file_is_an_error_even_with_fallback(cache, tmp_path):
    rules = tmp_path / "bad.rules"
    rules.write_text("nonsense\n")
    with pytest.raises(BackendCompilerFailed, match=r"bad\.rules:1"):
        cache(rules=[rules], fallback=True)


def test_a_cache_that_others_can_write_is_not_used(cache):
    (entry,) = cache()
    entry.unlink()
    entry.parent.chmod(0o777)
    with pytest.warns(UserWarning, match="without its cache"):
        assert cache() == {}


def test_processes_find_the_backend_and_share_the_cache(tmp_path):
    script = """
import torch
assert torch.compile(lambda x: x + 1, backend="graphopt")(torch.ones(())) == 2
"""
    environment = {**os.environ, "GRAPHOPT_CACHE_DIR": str(tmp_path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(cached_libraries(tmp_path)) == 1
