"""verify, expect, explain and passes from Python; and conditions on sizes under the backend."""

import pytest
import torch
from torch import Tensor, nn
from torch._dynamo.exc import BackendCompilerFailed

import graphopt
from agreement import assert_agrees, leaf

aten = torch.ops.aten
FUNCTIONS = "sin cos tanh sigmoid erf atan sinh asinh silu softplus expm1".split()  # noqa: SIM905
wrong_kernels = set()


def define_kernel(name):
    @torch.library.custom_op(f"kernels::{name}", mutates_args=())
    def kernel(x: Tensor) -> Tensor:
        return getattr(aten, name)(x) * (1.01 if name in wrong_kernels else 1)

    return f"op kernels::{name}(Tensor x) -> Tensor:\n  -> x\n" + (
        f"rule own_{name}(x):\n  match {name}(x)\n  replace kernels::{name}(x)\n"
    )


KERNELS = "".join(map(define_kernel, FUNCTIONS))


class Chain(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(p)

    def forward(self, x):
        for name in FUNCTIONS:
            x = x + self.dropout(getattr(aten, name)(self.linear(x).clamp(-1, 1))) / 2
        return x


@pytest.fixture(params=["backend", "file"])
def compile_with(request, tmp_path):
    """Returns the compiled model, after one call, and its report."""

    def compile_model(model, *args, rules="", dynamic=False, **options):
        (tmp_path / "r.rules").write_text(rules)
        options["rules"] = [tmp_path / "r.rules"] if rules else []
        if request.param == "file":
            graphopt.export(model, args, tmp_path / "in.json", dynamic)
            report = graphopt.compile(tmp_path / "in.json", tmp_path / "out.so", **options)
            owner = model if isinstance(model, nn.Module) else None
            return graphopt.load(tmp_path / "out.so", owner), report
        reports = []
        options["on_report"] = reports.append
        torch.compiler.reset()
        fast = torch.compile(model, backend="graphopt", dynamic=dynamic, options=options)
        try:
            fast(*args)
        except BackendCompilerFailed as error:
            raise error.inner_exception from None
        return fast, reports[0]

    return compile_model


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_one_wrong_python_kernel_among_ten_right_ones_is_named(compile_with, p):
    wrong_kernels.clear()
    _, report = compile_with(Chain(p), leaf(6, 8), rules=KERNELS, verify=True)
    assert report["verified_error"] < 1e-5
    wrong_kernels.add("erf")
    with pytest.raises(graphopt.Error, match=r"rule 'own_erf' .* changes the results"):
        compile_with(Chain(p), leaf(6, 8), rules=KERNELS, verify=True)


def test_a_failed_check_leaves_the_output_as_it_was(tmp_path):
    graphopt.export(torch.sin, (leaf(4),), tmp_path / "in.json")
    (tmp_path / "r.rules").write_text("rule r(x):\n  match sin(x)\n  replace cos(x)")
    (tmp_path / "out.so").write_text("earlier")
    with pytest.raises(graphopt.Error, match="rule 'r'"):
        graphopt.compile(
            tmp_path / "in.json", tmp_path / "out.so", rules=[tmp_path / "r.rules"], verify=True
        )
    assert (tmp_path / "out.so").read_text() == "earlier"


def test_expect_and_explain(compile_with, capsys):
    rules = "rule r(x):\n  match softmax(x, 0)\n  replace exp(log_softmax(x, 0))"
    with pytest.raises(graphopt.Error, match="expected to apply 1 times, but applied 0"):
        compile_with(lambda x: x.softmax(1), leaf(3, 4), rules=rules, expect={"r": 1})
    compile_with(lambda x: x.softmax(1), leaf(3, 4), rules=rules, expect={"r": 0}, explain=["r"])
    assert "but the pattern has 0" in capsys.readouterr().err


def model(x, w):
    values, _ = (x @ w).sin().topk(3)
    return values.reshape(-1) * 2


def as_cosine(graph):
    (node,) = graph.find_nodes(op="call_function", target=aten.sin.default)
    rows = node.meta["val"].size(0)
    with graph.inserting_before(node):
        flat = graph.call_function(torch.flatten, node.args)
        shifted = graph.call_method("sub", (flat, torch.pi / 2))
        cosine = graph.call_function(aten.cos.default, (shifted,))
        node.replace_all_uses_with(graph.call_function(aten.view.default, (cosine, [rows, -1])))
    graph.erase_node(node)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pass_may_call_any_function_at_symbolic_sizes(compile_with, dynamic):
    args = leaf(5, 4), leaf(4, 6)
    fast, report = compile_with(model, *args, passes=[as_cosine], dynamic=dynamic, verify=True)
    assert report["rules"]["as_cosine"]["hits"] == 1
    assert report["forward_kernels"] > 0
    assert_agrees(model, fast, leaf(7 if dynamic else 5, 4), args[1])


def doubling_in(phase):
    def doubling(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            if node.meta["phase"] == phase and node.args[1] == 2:
                node.args = (node.args[0], 4)

    return doubling


def test_a_pass_sees_backward_and_is_never_cached(compile_with):
    x = leaf(4)
    for phase, value, slope in (("backward", 2, 4), ("forward", 4, 2)):
        y = compile_with(lambda x: x * 2, x, passes=[doubling_in(phase)])[0](x)
        torch.testing.assert_close(
            (y, *torch.autograd.grad(y.sum(), x)), (x * value, x * 0 + slope)
        )
    with pytest.raises(graphopt.Error, match="pass 'doubling' changes the results"):
        compile_with(lambda x: x * 2, x, passes=[doubling_in("backward")], verify=True)


def shortening(graph):
    (node,) = graph.find_nodes(op="call_function", target=aten.mm.default)[:1]
    with graph.inserting_before(node):
        node.update_arg(0, graph.call_function(aten.slice.Tensor, (node.args[0], 1, 0, 2)))


def raising(graph):
    raise KeyError("from the pass")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (shortening, graphopt.Error, r"pass 'shortening'(.|\n)*needs f32\[5, 4\]"),
        (raising, KeyError, "from the pass"),
        (lambda graph: graph, graphopt.Error, "must edit its graph in place"),
    ],
)
def test_a_bad_pass_is_named(compile_with, function, error, message):
    with pytest.raises(error, match=message):
        compile_with(model, leaf(5, 4), leaf(4, 6), passes=[function])


def test_rules_for_ranges_of_sizes_work_together(tmp_path):
    (tmp_path / "r.rules").write_text("""
rule small(x):
    match   sin(x)
    where   x.size(0) <= 8
    replace x + 1
rule large(x):
    match   sin(x)
    where   x.size(0) > 20 and x.size(0) % 2 == 0
    replace x + 2
""")
    reports = []
    options = {"rules": [tmp_path / "r.rules"], "on_report": reports.append}
    fast = torch.compile(lambda x: x.sin(), backend="graphopt", dynamic=True, options=options)
    for rows in (12, 4, 30, 31, 5, 14, 40):
        x = leaf(rows, 3)
        expected = x + 1 if rows <= 8 else x + 2 if rows in (30, 40) else x.sin()
        torch.testing.assert_close(fast(x), expected)
    assert len(reports) == 3
