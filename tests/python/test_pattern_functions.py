"""Patterns in the words of model code, and traced rules beyond their examples."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import graphopt
from agreement import assert_agrees, leaf, observe
from cli import succeed

IMAGE, KERNEL = (2, 4, 6, 6), (4, 4, 3, 3)
# Each is model code and pattern at once. The second spelling, if any, is a near miss.
CALLS = {
    "conv2d(a, b, padding=1)": (IMAGE, KERNEL, "conv2d(a, b)"),
    "conv2d(a, b, stride=(2, 1))": (IMAGE, KERNEL, "conv2d(a, b, stride=2)"),
    "conv1d(a, b, groups=2)": ((2, 4, 6), (4, 2, 3), "conv2d(a, b, groups=2)"),
    "conv_transpose2d(a, b, stride=2)": (IMAGE, KERNEL, "conv2d(a, b, stride=2)"),
    "max_pool2d(a, 2) + b": (IMAGE, (3,), "max_pool2d(a, 2, 1) + b"),
    "max_pool2d(a, 3, 1) + b": (IMAGE, (4,), "max_pool2d(a, 3) + b"),
    "group_norm(a.sin(), 2, b)": (IMAGE, (4,), "group_norm(a.sin(), 4, b)"),
    "batch_norm(a, b.detach(), b.detach().exp())": (IMAGE, (4,), None),
    "rms_norm(a.sin(), [4], b, 0.001)": ((3, 4), (4,), "rms_norm(a.sin(), [4], b)"),
    "rms_norm(a, [4]) + b": ((3, 4), (4,), "rms_norm(a, [3]) + b"),
    "normalize(a.sin(), dim=-1) + b": ((3, 4), (4,), "normalize(a.sin(), dim=0) + b"),
    "cross_entropy(a, b.argmax(1))": (
        (5, 4),
        (5, 4),
        'cross_entropy(a, b.argmax(1), reduction="sum")',
    ),
    'nll_loss(a, b.argmax(1), reduction="none")': ((5, 4), (5, 4), "nll_loss(a, b.argmax(1))"),
    'mse_loss(a, b, reduction="sum")': ((5, 4), (5, 4), "mse_loss(a, b)"),
    "a.sin().flatten(1) + b": (IMAGE, (1,), "a.sin().flatten(2) + b"),
    "relu6(a) + logsigmoid(b)": ((4,), (4,), None),
    "pad(a, [1, 1]) * b": ((4,), (6,), "pad(a, [2, 0]) * b"),
}


def hits_and_misses(tmp_path, rule):
    (tmp_path / "r.rules").write_text(rule)
    report = graphopt.compile(
        tmp_path / "in.json", tmp_path / "out.so", rules=[tmp_path / "r.rules"], explain=["r"]
    )
    return report["rules"]["r"]["hits"], report["rules"]["r"]["misses"]


@pytest.mark.parametrize("call", CALLS)
def test_a_function_matches_and_builds_what_the_model_computes(tmp_path, call):
    *sizes, near_miss = CALLS[call]
    function, args = eval(f"lambda a, b: {call}", dict(vars(F))), [leaf(*size) for size in sizes]
    graphopt.export(function, args, tmp_path / "in.json")
    rule = "group once:\n rule r(a, b):\n  match {0}\n  replace {0}"
    if near_miss:
        assert hits_and_misses(tmp_path, rule.format(near_miss))[0] == 0
    assert hits_and_misses(tmp_path, rule.format(call))[0] == 1
    assert_agrees(function, graphopt.load(tmp_path / "out.so"), *args)


def test_a_miss_names_the_function_that_the_rule_wrote(tmp_path):
    args = leaf(5, 4), torch.randint(4, (5,))
    graphopt.export(lambda x, y: F.nll_loss(x.sin(), y), args, tmp_path / "in.json")
    _, (miss,) = hits_and_misses(tmp_path, "rule r(x, y):\n match cross_entropy(x, y)\n replace x")
    assert "the pattern has cross_entropy, which needs aten._log_softmax (r.rules:2:8)" in miss


def test_a_rule_can_ask_for_a_parameter(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ x.T

    with torch.autocast("cpu"):
        graphopt.export(Model(4, 4, bias=False), (leaf(4, 4),), tmp_path / "in.json")
    rule = "group once:\n rule r(x, w):\n  match x @ w\n  where w.is_parameter\n"
    rule += "  replace (w.T @ x.T).T"
    assert hits_and_misses(tmp_path, rule)[0] == 1


class InPlace(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.view = view

    def forward(self, x, b):
        y = x.sin()
        self.view(y).add_(b).relu_()
        return y * 2


@pytest.mark.parametrize("view", [lambda y: y[:, :3], lambda y: y[1], lambda y: y[1, 2:]])
@pytest.mark.parametrize("route", ["training", "inference", "pt2"])
def test_in_place_ops_on_a_view_match(tmp_path, view, route):
    model, args = (
        InPlace(view),
        [torch.randn(s, requires_grad=route == "training") for s in ((4, 5), (1,))],
    )
    if route == "pt2":
        torch.export.save(torch.export.export(model, tuple(args)), tmp_path / "m.pt2")
        (tmp_path / "m.pt2").rename(tmp_path / "in.json")
    else:
        graphopt.export(model, args, tmp_path / "in.json")
    rule = "rule r(x, b):\n match x.add_(b).relu_()\n replace clamp_min(x - -b, 0)"
    assert hits_and_misses(tmp_path, rule)[0] == 1
    assert_agrees(model, graphopt.load(tmp_path / "out.so"), *args)


def traced_hits(function, rule, *args, dynamic=None, tolerance=1e-4):
    reports = []
    torch.compiler.reset()
    options = {"rules": [rule], "on_report": reports.append, "explain": [rule.name]}
    fast = torch.compile(function, backend="graphopt", dynamic=dynamic, options=options)
    found, expected = (observe(f, args)[0] for f in (fast, function))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return reports[0]["rules"][rule.name]["hits"]


def rms_norm(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


PATTERNS = {
    "a reshaped product": (lambda x, w: (x @ w).reshape(-1, 3, 2).relu(), (6, 6)),
    "a linear layer": (lambda x, w: F.gelu(F.linear(x, w, w[0])), (6, 6)),
    "heads": (lambda x, w: (x * w).view(*x.shape[:-1], 2, -1).transpose(0, -2).flatten(-2), (6,)),
    "halves": (lambda x, w: torch.cat(x.chunk(2, -1)[::-1], -1) * w, (6,)),
    "casts": (rms_norm, (6,)),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_traced_rule_matches_at_other_sizes_ranks_and_dtypes(name):
    function, sizes = PATTERNS[name]

    def replacement(x, w):
        return -function(x + 0, w).neg()

    rule = graphopt.rule(
        lambda x, w: function(x, w).sin(),
        lambda x, w: (replacement(x, w) - torch.pi / 2).cos(),
        (torch.randn(5, 6), torch.randn(sizes)),
        name="r",
    )

    def model(x, w):
        return function(x, w).sin()

    assert traced_hits(model, rule, leaf(5, 6), leaf(*sizes), dynamic=True) == 1
    assert traced_hits(model, rule, leaf(3, 4, 6).transpose(0, 1).detach(), leaf(*sizes)) == 1
    halves = leaf(2, 3, 5, 6).bfloat16(), leaf(*sizes).bfloat16()
    assert traced_hits(model, rule, *halves, tolerance=0.5) == 1


@torch.library.custom_op("traced::add_norm", mutates_args=())
def add_norm(x: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return x + residual, F.layer_norm(x + residual, w.shape, w, b)


add_norm.register_fake(lambda x, residual, w, b: (torch.empty_like(x), torch.empty_like(x)))


def test_traced_rules_carry_over_to_autocast():
    def pattern(x, residual, w, b):
        total = x + residual
        return total, F.layer_norm(total, w.shape, w, b)

    def mlp(x, up, down):
        return F.linear(F.layer_norm(F.linear(x, up) + x, (8,)), down)

    def model(x, w, b, up):
        total, y = pattern(mlp(x, up, up), x, w, b)
        return total * y

    args = leaf(2, 5, 8), leaf(8), leaf(8), leaf(8, 8)
    rules = (
        graphopt.rule(pattern, add_norm, [torch.randn(size) for size in ((3, 8), (3, 8), 8, 8)]),
        graphopt.rule(
            mlp,
            lambda x, up, down: F.layer_norm(x - -F.linear(x, up), (8,)) @ down.T,
            (leaf(3, 8), leaf(8, 8), leaf(8, 8)),
        ),
    )
    autocast = torch.autocast("cpu")(model)
    assert [traced_hits(autocast, rule, *args, tolerance=0.3) for rule in rules] == [1, 1]


def test_a_saved_traced_rule_carries_over_too(tmp_path):
    rule = graphopt.rule(
        torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, (torch.randn(3),), name="r"
    )
    rule.save(tmp_path / "r.rules")
    graphopt.export(torch.tanh, (leaf(2, 3, 4).double(),), tmp_path / "in.json")
    succeed(
        tmp_path / "in.json",
        "-o",
        tmp_path / "out.so",
        "--rules",
        tmp_path / "r.rules",
        "--expect=r=1",
        "--verify",
    )
