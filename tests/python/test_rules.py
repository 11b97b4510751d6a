"""Rules on captured models: through the CLI, and traced from Python."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import graphopt
from agreement import assert_agrees, leaf

PLUGIN = Path(shutil.which("graphopt")).parents[1] / "lib" / "libtest_plugin.so"


@pytest.fixture
def cli(tmp_path):
    """Compiles a function with a rule file, into tmp_path/out.so."""

    def run(function, args, rules, *flags, dynamic=False):
        graphopt.export(function, args, tmp_path / "in.json", dynamic)
        (tmp_path / "a.rules").write_bytes(rules.encode() if isinstance(rules, str) else rules)
        command = ["graphopt", "in.json", "-o", "out.so", "--rules", "a.rules", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def rewritten(cli, tmp_path):
    """Checks that a rewritten function agrees with eager, and returns the report on its rules."""

    def check(function, args, rules, **options):
        result = cli(function, args, rules, "--report=report.json", **options)
        assert result.returncode == 0, result.stderr
        assert_agrees(function, graphopt.load(tmp_path / "out.so"), *args)
        return json.loads((tmp_path / "report.json").read_text())["rules"]

    return check


RIGHT_RULES = {
    "tanh(x)": "2 * sigmoid(2 * x) - 1",
    "silu(x)": "x / (1 + exp(-x))",
    "relu(x)": "x.clamp_min(0)",
    "x ** 3": "x * x * x",
    "cos(x)": "sin(x + 1.5707963267948966)",
    "log1p(x)": "log(1 + x)",
    "rsqrt(x)": "1 / sqrt(x)",
    "abs(x)": "maximum(x, -x)",
    "softmax(x, -1)": "exp(log_softmax(x, -1))",
    "sinh(x)": "(exp(x) - exp(-x)) / 2",
}


def eleven_steps(x, w):
    x = functional.silu(torch.tanh(x @ w)).relu() ** 3
    x = functional.gelu(x.cos() @ w)
    return torch.sinh(torch.rsqrt(x.abs().log1p() + 1)).softmax(-1)


def test_verify_names_the_wrong_rule_among_ten_right_ones(cli, tmp_path):
    rules = [
        f"rule right_{n}(x):\n match {pattern}\n replace {replacement}\n"
        for n, (pattern, replacement) in enumerate(RIGHT_RULES.items())
    ]
    args = (leaf(8, 16), leaf(16, 16))
    hits = [f"--expect=right_{n}=1" for n in range(10)]
    passed = cli(eleven_steps, args, "".join(rules), "--verify", *hits)
    assert (passed.returncode, passed.stderr) == (0, "")
    assert "verified" in passed.stdout
    library = (tmp_path / "out.so").read_bytes()

    rules.insert(6, "rule wrong(x):\n match gelu(x)\n replace x * sigmoid(1.702 * x)\n")
    failed = cli(eleven_steps, args, "".join(rules), "--verify")
    assert failed.returncode == 1
    assert (
        "rule 'wrong' (a.rules:19:1) at forward node gelu (aten.gelu, test_rules" in failed.stderr
    )
    assert (tmp_path / "out.so").read_bytes() == library


def test_verify_finds_a_wrong_gradient(cli):
    rules = "rule s(x):\n match exp(x)\n replace expm1(x) + 1\n backward g\n gradient x = g * x"
    failed = cli(lambda x: x.exp(), (leaf(8),), rules, "--verify")
    assert failed.returncode == 1
    assert "rule 's'" in failed.stderr
    assert "the gradient of 'x' differs" in failed.stderr


def test_verify_refuses_only_the_random_ops_that_libtorch_runs(cli):
    assert cli(lambda x: functional.dropout(x), (leaf(8),), "", "--verify").returncode == 0
    refused = cli(lambda x: torch.poisson(x.exp()), (leaf(8),), "", "--verify")
    assert refused.returncode == 3
    assert "is random" in refused.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rule_file_may_come_from_windows(cli, encoding):
    rules = "rule r(x):\r\n\tmatch exp(x)\r\n\treplace expm1(x) + 1\r\n".encode(encoding)
    assert cli(torch.exp, (leaf(8),), rules, "--expect=r=1", "--emit=ir").returncode == 0


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--expect=r=2", 1, "expected to apply 2 times, but applied 1"),
        ("--expect=r", 2, "RULE=N"),
        ("--explain=q", 2, "no rule named 'q'"),
        ("--rules=missing.rules", 2, "missing.rules"),
        ("--plugin=in.json", 2, "cannot load the plugin"),
        ("--memory-budget=2", 2, "from 0 to 1"),
    ],
)
def test_failures_have_their_status(cli, tmp_path, flag, status, message):
    result = cli(torch.exp, (leaf(8),), "rule r(x):\n match exp(x)\n replace x", flag)
    assert (result.returncode, message in result.stderr) == (status, True)
    assert not (tmp_path / "out.so").exists()


def test_a_plugin_brings_kernels_ops_and_rules(cli, tmp_path):
    def function(x):
        return x * x.sigmoid() * 2

    result = cli(function, (leaf(3, 5),), "", f"--plugin={PLUGIN}", "--verify")
    assert "custom ops test_plugin.swish x1\n" in result.stdout, result.stderr
    torch.ops.load_library(PLUGIN)
    assert_agrees(function, graphopt.load(tmp_path / "out.so"), leaf(3, 5))


OWN_PRODUCT = """
rule r(a, b):
    match tanh(a) * b
    t = 2 * sigmoid(2 * a) - 1
    replace t * b
    backward g
    gradient a, b = g * b * (1 - t * t), g * t
"""


@pytest.mark.parametrize(
    ("function", "hits"),
    [
        (lambda x, y: x.tanh() * y, 1),
        (lambda x, y: x.tanh() * x + y, 1),
        (lambda x, y: x + y + (x + y).tanh() * (x - y) + x, 1),
        (lambda x, y: ((x.tanh() * y).tanh() * y).tanh() * x, 3),
        (lambda x, y: (lambda a, b: a.tanh() * b)(*(x * y).chunk(2, -1)), 1),
        (lambda x, y: (lambda z: (z, z.sin(), x))(x.tanh() * y), 1),
        (lambda x, y: x.tanh() * y.detach() + y, 1),
        (lambda x, y: x.clone().add_(y).tanh().mul(x.t().clone().t()), 1),
        (lambda x, y: x.tanh().detach() * y + x, 0),
        (lambda x, y: (lambda t: t * y + t)(x.tanh()), 0),
    ],
)
def test_a_backward_half_keeps_gradients_right(rewritten, function, hits):
    report = rewritten(function, (leaf(4, 6), leaf(4, 6)), OWN_PRODUCT)
    assert report["r"]["hits"] == report["r"]["replaced_backwards"] == hits


def test_a_backward_half_does_not_differentiate_what_the_model_does_not(rewritten):
    def function(x, y):
        total = x + y
        with torch.no_grad():
            gate = total.tanh()
        return gate * total

    assert rewritten(function, (leaf(4), leaf(4)), OWN_PRODUCT)["r"]["hits"] == 0


def test_a_backward_half_leaves_a_custom_function_its_own(rewritten, tmp_path):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def function(x, y):
        return (Reversed.apply(x) * y).sin().tanh() * y.cos()

    assert rewritten(function, (leaf(4), leaf(4)), OWN_PRODUCT)["r"]["hits"] == 1
    options = {"rules": [tmp_path / "a.rules"]}
    compiled = torch.compile(function, backend="graphopt", options=options)
    assert_agrees(function, compiled, leaf(4), leaf(4))


def test_a_module_is_replaced_though_it_shares_its_weight(cli, tmp_path):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6, bias=False))
    model[2].weight = model[0].weight
    rules = """
    rule r(x, w, b: Tensor?):
        match module(x, weight=w, bias=b)
        in class "Linear"
        replace (w @ x.T).T + b
        backward g
        gradient x, w, b = g @ w, g.T @ x, g.sum(0)
    """
    result = cli(model, (leaf(3, 6),), rules, "--expect=r=2", "--verify")
    assert (result.returncode, result.stderr) == (0, "")

    reports = []
    options = {"rules": [tmp_path / "a.rules"], "on_report": reports.append}
    assert_agrees(model, torch.compile(model, backend="graphopt", options=options), leaf(3, 6))
    assert reports[0]["rules"]["r"]["replaced_backwards"] == 2


def test_a_backward_half_with_two_outputs(rewritten):
    def function(x, y):
        total = x + y
        return total.cos() + total.exp() * y

    rules = """
    rule r(a, b):
        total = a + b
        match total, exp(total)
        replace b - -a, exp(a) * exp(b)
        backward d_total, d_exp
        d = d_total + d_exp * exp(a + b)
        gradient a, b = d, d
    """
    assert rewritten(function, (leaf(4, 6), leaf(4, 6)), rules)["r"]["replaced_backwards"] == 1


@torch.library.custom_op("test_rules::scaled_linear", mutates_args=())
def scaled_linear(x: Tensor, weight: Tensor, scale: float) -> Tensor:
    return functional.linear(x, weight) * scale


@scaled_linear.register_fake
def _(x, weight, scale):
    return x.new_empty(*x.shape[:-1], weight.size(0))


def test_a_traced_rule_applies_at_other_sizes_and_can_be_saved(rewritten, tmp_path):
    examples = (torch.empty(2, 3, 4), torch.empty(5, 4), 1.0)
    rule = graphopt.rule(lambda x, w, s: (x @ w.T) * s, scaled_linear, examples, name="r")
    rule.save(tmp_path / "traced.rules")

    def function(x, v, w):
        return 0.5 * functional.linear(functional.linear(x.transpose(0, 1), v) * 3, w)

    args = (leaf(7, 2, 6), leaf(9, 6), leaf(1, 9))
    text = (tmp_path / "traced.rules").read_text()
    assert rewritten(function, args, text)["r"]["hits"] == 2
    assert rewritten(function, args, text, dynamic=({0: "s", 1: "b"}, None, None))["r"]["hits"] == 2


def test_a_traced_rule_brings_the_backward_of_its_replacement():
    def pattern(x, weight, eps):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def replacement(x, weight, eps):
        return x / torch.sqrt((x * x).sum(-1, keepdim=True) / x.size(-1) + eps) * weight

    rule = graphopt.rule(pattern, replacement, (leaf(2, 3), leaf(3), 1e-5))
    reports = []

    def function(x, weight):
        return x + pattern(pattern(x, weight, 0.1), weight, 0.2)

    options = {"rules": [rule], "on_report": reports.append}
    compiled = torch.compile(function, backend="graphopt", options=options)
    assert_agrees(function, compiled, leaf(5, 8), leaf(8))
    assert reports[0]["rules"]["pattern"]["derived_backwards"] == 2


def test_a_float_attribute_is_captured_at_dynamic_sizes(tmp_path):
    class Shift(nn.Module):
        by = 0.25

        def forward(self, x):
            return (x + self.by).exp()

    rules = tmp_path / "a.rules"
    rules.write_text("rule r(x, c: Scalar):\n match exp(x + c)\n replace exp(x) * 2.718281828 ** c")
    model, reports = Shift(), []
    options = {"rules": [rules], "on_report": reports.append}
    compiled = torch.compile(model, backend="graphopt", dynamic=True, options=options)
    for by, size in ((0.25, 3), (0.25, 5), (0.5, 5)):
        model.by = by
        assert_agrees(model, compiled, leaf(size))
    assert [report["rules"]["r"]["hits"] for report in reports] == [1, 1]


def test_a_traced_rule_refuses_a_number_that_python_computed():
    with pytest.raises(graphopt.UnsupportedError, match="float arguments"):
        graphopt.rule(lambda x, s: x / s, lambda x, s: x * (1 / s), (torch.empty(2), 2.0))


def test_a_memory_budget_saves_less_and_changes_nothing():
    layers = [(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*(layer for block in layers for layer in block))
    reports = []
    for budget in (1, 0.5):
        options = {"memory_budget": budget, "on_report": reports.append}
        assert_agrees(
            model, torch.compile(model, backend="graphopt", options=options), leaf(64, 32)
        )
    assert reports[1]["saved_bytes"] <= reports[0]["saved_bytes"] / 2
