"""A rewritten site gets its replacement's derivative, and what changes types is derived again."""

import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import graphopt
from agreement import leaf, observe
from conformance.rewrites import Reversed, hooked
from conftest import ROOT


@pytest.fixture
def rewritten(tmp_path):
    """Checks the rewritten `function` against `expected` in eager. Returns the report of rule r."""

    def rewrite(function, rules, *args, expected=None, dynamic=False):
        graph, file, library = (tmp_path / name for name in ("in.json", "r.rules", "out.so"))
        file.write_text(rules)
        graphopt.export(function, args, graph, dynamic)
        report = graphopt.compile(graph, library, rules=[file], explain=["r"])
        loaded = graphopt.load(library, function if isinstance(function, nn.Module) else None)
        found, eagers = (observe(f, args)[0] for f in (loaded, expected or function))
        torch.testing.assert_close(found, eagers, atol=1e-4, rtol=1e-4)
        return report["rules"]["r"]

    return rewrite


CLIPPED = "rule r(x):\n  match tanh(x)\n  replace hardtanh(x, -0.5, 0.5)"
SAME_AS_TANH = "rule r(x):\n  match tanh(x)\n  replace 2 * sigmoid(2 * x) - 1"


def clipped(x):
    return F.hardtanh(x, -0.5, 0.5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        lambda f, x, w: f(x @ w) * x,
        lambda f, x, w: f(f(x) + x) @ w,
        lambda f, x, w: (f(x), f(x @ w).sum()),
        lambda f, x, w: torch.utils.checkpoint.checkpoint(f, x @ w, use_reentrant=False) * 2,
    ],
)
def test_the_gradient_is_the_replacements(rewritten, model, dynamic):
    outcome = rewritten(
        lambda x, w: model(torch.tanh, x, w),
        CLIPPED,
        leaf(5, 4),
        leaf(4, 4),
        expected=lambda x, w: model(clipped, x, w),
        dynamic=dynamic,
    )
    assert outcome["derived_backwards"] == outcome["hits"] > 0
    assert outcome["recomputed_nodes"] == 0


def test_a_value_inside_the_match_keeps_the_gradient_of_its_other_uses(rewritten):
    def model(x, f=lambda x, e: e * e.sin()):
        e = x.exp()
        return f(x, e) + e

    rule = "rule r(x):\n  e = exp(x)\n  match e * sin(e)\n  replace x.cos()"
    assert rewritten(model, rule, leaf(6), expected=lambda x: model(x, lambda x, _: x.cos()))[
        "hits"
    ]


UNUSUAL = {
    "a hook": (lambda x: hooked(x.tanh()) * 2, "cannot be found in backward"),
    "a Function": (lambda x: Reversed.apply(x.tanh()) * 2, "cannot be found in backward"),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_a_backward_that_is_not_autograds_stays_only_for_the_same_values(rewritten, case):
    function, reason = UNUSUAL[case]
    assert rewritten(function, SAME_AS_TANH, leaf(6))["kept_backwards"] == 1
    assert reason in rewritten(function, CLIPPED, leaf(6))["misses"][0]


def test_a_detach_inside_the_match_is_not_lost(rewritten):
    def function(x):
        return x.sin().detach().exp() * x

    rule = "rule r(x, y):\n  match exp(sin(x)) * y\n  replace y / exp(-sin({}))"
    assert rewritten(function, rule.format("x"), leaf(6))["kept_backwards"] == 1
    assert (
        "does not differentiate" in rewritten(function, rule.format("y + 1"), leaf(6))["misses"][0]
    )


def layout(there, back):
    return f"""
op derived::flipped(Tensor x) -> Tensor:
    x: [a, b] -> [b, a]
group layout:
    rule r(x):
        match   y = sin(x)
        replace {there}
    rule leave(x):
        match   y = tanh(x)
        replace {back}
"""


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [4, 6])
def test_what_lies_between_a_groups_rules_is_derived_again(rewritten, rows, dynamic):
    def function(x):
        y = x.sin()
        return (y.exp() * y + y.detach()).tanh() * x

    assert rewritten(function, layout("y.T", "y.T"), leaf(rows, 4), dynamic=dynamic)["hits"] == 1


def test_a_region_on_half_the_rows_has_those_sizes_in_backward(rewritten):
    def function(x, w, there=lambda y: y, back=lambda y: y):
        y = there(x.sin())
        return back((F.layer_norm(y, (4,), w) * y.softmax(-1) + w).tanh())

    def halved(x, w):
        return function(x, w, lambda y: y[::2], lambda y: torch.cat([y, y]))

    rules = layout("y[::2]", "cat([y, y])")
    assert rewritten(function, rules, leaf(6, 4), leaf(4), expected=halved)["hits"] == 1


def test_a_new_dtype_is_differentiated_as_far_as_it_flows(rewritten):
    def function(x, w, wide=lambda y: y):
        return (wide(x.sin()).exp() * 2 + w).float()

    rule = "group wide:\n rule r(x):\n  match y = sin(x)\n  replace y.double()\n"
    rule += " rule back(a, b):\n  match y = a + b\n  replace y.float()"
    assert rewritten(function, rule, leaf(6), leaf(6))["hits"] == 1


@torch.library.custom_op("derived::flipped", mutates_args=())
def flipped(x: Tensor) -> Tensor:
    return x.T.clone(memory_format=torch.contiguous_format)


def test_a_layout_without_a_derivative_is_an_error_even_with_the_same_sizes(rewritten):
    rules = layout("derived::flipped(y)", "derived::flipped(y)")
    with pytest.raises(graphopt.Error, match="puts an op without a derivative after sin"):
        rewritten(lambda x: x.sin().exp().tanh(), rules, leaf(4, 4))
    stated = rules.replace("[b, a]", "[b, a]\n    backward d\n    gradient x = derived::flipped(d)")
    assert rewritten(lambda x: x.sin().exp().tanh(), stated, leaf(6, 4))["derived_backwards"] == 1


def test_other_sizes_without_a_derivative_are_an_error(rewritten):
    rule = "op derived::flipped(Tensor x) -> Tensor:\n  x: [a, b] -> [b, a]\n"
    rule += "rule r(x):\n  match y = x + 1\n  replace derived::flipped(y)"
    with pytest.raises(graphopt.Error, match="its replacement has no derivative"):
        rewritten(lambda x: (x + 1).sum(), rule, leaf(6, 4))


@torch.library.custom_op("derived::scaled", mutates_args=())
def scaled(x: Tensor, w: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    return x * w * factor, x.sum(0)


@torch.library.custom_op("derived::registered", mutates_args=())
def registered(x: Tensor, w: Tensor, factor: float) -> Tensor:
    return (x * w * factor).tanh()


def remember(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2], output)
    ctx.factor = inputs[2]


def differentiate(ctx, gradient):
    x, w, y = ctx.saved_tensors
    gradient = gradient * (1 - y * y) * ctx.factor
    return gradient * w, (gradient * x).reshape(-1, len(w)).sum(0), None


registered.register_fake(lambda x, w, factor: x.new_empty(x.shape))
registered.register_autograd(differentiate, setup_context=remember)


@pytest.mark.parametrize("dynamic", [False, ({0: "rows"},)])
def test_a_registered_derivative_is_used(rewritten, dynamic):
    rule = "op derived::registered(Tensor x, Tensor w, float factor) -> Tensor:\n  -> x\n"
    rule += "rule r(x, w):\n  match x * w\n  replace derived::registered(x, w, 3.0)"
    outcome = rewritten(
        lambda x, w: (x.mT * w).sin(),
        rule,
        leaf(5, 4, 3),
        leaf(4),
        expected=lambda x, w: registered(x.mT, w, 3.0).sin(),
        dynamic=dynamic,
    )
    assert outcome["derived_backwards"] == 1


SCALED = """
op derived::scaled(Tensor x, Tensor w, float factor) -> (Tensor, Tensor):
    -> x, w
    results  y, _
    backward d
    gradient x = d * w * factor
    {}
rule r(x, w):
    match   x * w
    replace derived::scaled(x, w, 3.0)[0] + 1
"""


def test_an_ops_block_states_its_backward_once(rewritten):
    def run(line):
        return rewritten(
            lambda x, w: x * w,
            SCALED.format(line),
            leaf(5, 4),
            leaf(4),
            expected=lambda x, w: x * w * 3 + 1,
        )

    assert run("gradient w = (d * y / w).sum(0)")["derived_backwards"] == 1
    with pytest.raises(graphopt.Error, match=r"add 'gradient w = \.\.\.' to the op"):
        run("")


def test_rules_apply_in_a_branch_where_its_backward_stays_right(rewritten):
    def function(x):
        return torch.cond(x.sum() > -100, lambda x: x.tanh() * 2, lambda x: x.cos(), (x,))

    assert rewritten(function, SAME_AS_TANH, leaf(6))["kept_backwards"] == 1
    assert "the backward of a branch" in rewritten(function, CLIPPED, leaf(6))["misses"][0]
    outcome = rewritten(function, CLIPPED, torch.randn(6), expected=lambda x: clipped(x) * 2)
    assert outcome["hits"] == 1


def test_rules_apply_in_a_loop(rewritten):
    def function(x, f=torch.tanh):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, f(x) * 2), start)[1]

    outcome = rewritten(function, CLIPPED, torch.randn(6), expected=lambda x: function(x, clipped))
    assert outcome["hits"] == 1


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_rewrites_that_keep_the_function_keep_the_gradients(count):
    command = [sys.executable, "-m", "conformance.rewrites", str(count)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(run.stdout.split()[0]) > count * 0.7


def written_through_a_view(x):
    y = x * 2
    total = y.sum()
    y[:, :2].tanh_()
    return y.sin() + total


@pytest.mark.parametrize(
    "function", [written_through_a_view, lambda x: F.linear(x.view(2, 2, 4), x, x[0]).tanh_() * 2]
)
def test_a_write_to_a_view_is_replaced_only_by_the_same_value(rewritten, function):
    assert rewritten(function, CLIPPED, leaf(4, 4))["hits"] == 0
    assert rewritten(function, SAME_AS_TANH, leaf(4, 4))["kept_backwards"] == 1


def test_another_use_of_a_written_base_keeps_the_writes_gradient(rewritten):
    rule = "rule r(x):\n  match x.sum()\n  replace x.sum(0).sum(0)"
    assert rewritten(written_through_a_view, rule, leaf(4, 4))["hits"] == 1


SOFT_GATE = "rule r(x, y):\n  match x * (y > 0)\n  replace x * sigmoid(y)"
TRUNCATED = "rule r(x):\n  match x.to(int8).float()\n  replace "


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x, w: x * (x @ w > 0), SOFT_GATE),
        (lambda x, w: x * (w > 0), SOFT_GATE),
        (lambda x, w: x.to(torch.int8).float() * w, TRUNCATED + "x + (trunc(x) - x).detach()"),
        (
            lambda x, w: x.to(torch.int8).float() * w,
            TRUNCATED + "trunc(x)\n  backward d\n  gradient x = d",
        ),
    ],
)
def test_a_gradient_for_which_the_model_has_no_place_is_a_miss(rewritten, function, rule):
    report = rewritten(function, rule, leaf(4, 4), leaf(4, 4))
    assert report["hits"] == 0
    assert "the pattern passes no gradient" in report["misses"][0]


def test_a_new_gradient_joins_one_that_the_model_has(rewritten):
    args = leaf(4, 4), leaf(4, 4)
    soft = lambda x, w: x * w.sigmoid() + w  # noqa: E731
    assert rewritten(lambda x, w: x * (w > 0) + w, SOFT_GATE, *args, expected=soft)["hits"] == 1


@pytest.mark.parametrize(("needs_gradient", "hits"), [(True, 0), (False, 1)])
def test_the_backend_knows_which_inputs_need_a_gradient(tmp_path, needs_gradient, hits):
    (tmp_path / "r.rules").write_text(SOFT_GATE)
    reports = []
    options = {"rules": [tmp_path / "r.rules"], "on_report": reports.append}
    compiled = torch.compile(lambda x, w: x * (w > 0), backend="graphopt", options=options)
    compiled(leaf(4), torch.randn(4, requires_grad=needs_gradient))
    assert reports[0]["rules"]["r"]["hits"] == hits


def test_a_hook_on_a_value_with_a_zero_derivative_is_not_lost(rewritten):
    rule = "rule r(x):\n  match round(x)\n  replace x + (floor(x + 0.5) - x).detach()"
    assert rewritten(lambda x: hooked((x * 3).round()) * x, rule, leaf(4))["derived_backwards"] == 0


def test_a_far_bound_is_another_value(rewritten):
    rule = "rule r(x):\n  match relu(x)\n  replace clamp(x, 0, 500)"
    assert rewritten(lambda x: hooked((x * 1000).relu()), rule, leaf(16))["hits"] == 0


def test_a_traced_rule_keeps_a_functions_backward_and_the_meaning_of_its_dims():
    def model(x):
        return x.neg().softmax(1)

    rules = [
        graphopt.rule(
            lambda x: x.neg(), lambda x: Reversed.apply(0 - x), [torch.empty(2, 3)], name="f"
        ),
        graphopt.rule(
            lambda x: x.softmax(1), lambda x: x.softmax(-1), [torch.empty(2, 3)], name="s"
        ),
    ]
    compiled = torch.compile(model, backend="graphopt", options={"rules": rules})
    x = leaf(2, 5, 7)
    expected = observe(lambda x: Reversed.apply(0 - x).softmax(1), [x])[0]
    torch.testing.assert_close(observe(compiled, [x])[0], expected)
