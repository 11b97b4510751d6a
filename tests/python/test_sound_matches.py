"""Sites at which a rule would give wrong values or gradients, each beside one where it is right."""

import pytest
import torch
from torch import Tensor, nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn import functional

import graphopt
from agreement import assert_agrees, leaf
from cli import succeed


@pytest.fixture
def outcome(tmp_path):
    """Checks the rewritten function against eager. Returns the hits, and what --explain says."""

    def rewrite(function, rule, *args):
        graph, rules, library = (tmp_path / name for name in ("in.json", "r.rules", "out.so"))
        rules.write_text(rule)
        graphopt.export(function, args, graph)
        printed = succeed(graph, "-o", library, "--rules", rules, "--explain=r")
        model = function if isinstance(function, nn.Module) else None
        assert_agrees(function, graphopt.load(library, model), *args)
        return int(printed.partition(" r x")[2].split()[0].rstrip(",")), printed

    return rewrite


SILU = """
rule r(x):
    match   x * sigmoid(x)
    replace silu(x)
    backward d
    gradient x = silu_backward(d, x)
"""


def without_gradient(function, *args):
    with torch.no_grad():
        return function(*args)


TWINS = {
    "a copy": (lambda x, w: x * x.clone().sigmoid() + w, 1),
    "a product, twice": (lambda x, w: (x * w) * (x * w).sigmoid(), 1),
    "a copy under no_grad": (lambda x, w: x * without_gradient(torch.clone, x).sigmoid() + w, 0),
    "a product under no_grad": (
        lambda x, w: without_gradient(torch.mul, x, w) * (x * w).sigmoid(),
        0,
    ),
    "one factor under no_grad": (
        lambda x, w: (x * w) * (without_gradient(torch.clone, x) * w).sigmoid(),
        0,
    ),
}


@pytest.mark.parametrize("case", TWINS)
def test_two_computations_are_one_capture_only_with_one_gradient(outcome, case):
    function, hits = TWINS[case]
    assert outcome(function, SILU, leaf(4, 8), leaf(4, 8))[0] == hits


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(8, 8, bias=False)
        self.adapter = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


@pytest.mark.parametrize(
    ("layer", "left_out"),
    [
        (lambda: nn.Linear(8, 8, bias=False), None),
        (lambda: nn.Linear(8, 8), "bias"),
        (Adapted, "adapter.weight"),
    ],
)
def test_a_module_rule_must_take_all_that_the_module_uses(outcome, layer, left_out):
    rule = 'rule r(x, w):\n  match module(x, weight=w)\n  in "0"\n  replace x @ w.T'
    hits, printed = outcome(nn.Sequential(layer()), rule, leaf(4, 8))
    assert hits == (left_out is None)
    assert (f"does not take the module's '{left_out}'" in printed) == (left_out is not None)


@pytest.mark.parametrize(
    ("function", "hits"),
    [
        (lambda x, w: functional.linear(x, w, w[0]), 1),
        (lambda x, w: w[0] + functional.linear(x, w), 1),
        (lambda x, w: x + functional.linear(x, w), 0),
        (lambda x, w: torch.addmm(x, x, w.T), 0),
    ],
    ids=["a bias", "a bias that is added", "a residual", "a residual in addmm"],
)
def test_a_bias_is_a_vector(outcome, function, hits):
    rule = "rule r(x, w, b):\n  match linear(x, w, b)\n  replace x @ w.T - neg(b)"
    found, printed = outcome(function, rule, leaf(4, 8), leaf(8, 8))
    assert found == hits
    assert ("a bias is a vector" in printed) == (hits == 0)


@torch.library.custom_op("sound::glu", mutates_args=())
def glu(g: Tensor, u: Tensor) -> Tensor:
    return functional.silu(g) * u


def glu_rule(first, second):
    return f"""
op sound::glu(Tensor {first}, Tensor {second}) -> Tensor:
    {first}: [*sizes], {second}: [*sizes] -> {first}
rule r(gate, up):
    match   silu(gate) * up
    replace sound::glu(gate, up)
"""


def test_a_site_that_the_shape_function_rejects_is_a_miss(outcome):
    def function(x, w):
        return functional.silu(x) * x.cos() + functional.silu(w) * x

    hits, printed = outcome(function, glu_rule("g", "u"), leaf(4, 8), leaf(8))
    assert hits == 1
    assert "sound.glu does not take these arguments: the shape of u is [4, 8]" in printed


def gated(a, b):
    return functional.silu(a) * b


def test_a_declaration_may_have_names_of_its_own(outcome):
    assert outcome(gated, glu_rule("first", "second"), leaf(4), leaf(4))[0] == 1


def test_a_declaration_that_swaps_the_registered_names_is_refused_on_each_route(outcome, tmp_path):
    message = "declared with 'u' as argument 1, but is registered as sound::glu"
    with pytest.raises(RuntimeError, match=message):
        outcome(gated, glu_rule("u", "g"), leaf(4), leaf(4))
    rules = tmp_path / "r.rules"
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(gated, backend="graphopt", options={"rules": [rules]})(leaf(4), leaf(4))
    succeed(tmp_path / "in.json", "--emit=json", "-o", tmp_path / "out.json", "--rules", rules)
    with pytest.raises(graphopt.Error, match=message):
        graphopt.to_fx(tmp_path / "out.json")
