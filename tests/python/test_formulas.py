"""Ops that are declared by a formula, and weights that such ops transform once."""

import pytest
import torch
from torch import Tensor, nn

import graphopt
from agreement import assert_agrees, leaf
from cli import run

SOFTSIGN = """
op formula::softsign(Tensor x, float floor) -> Tensor:
    size = x.abs() + floor
    return x / size
rule softsign(x):
    match   x / (x.abs() + 1)
    replace formula::softsign(x, 1.0)
"""


def softsign_between(x, y):
    total = x + y
    return (total / (total.abs() + 1)).sin()


@pytest.fixture
def files(tmp_path):
    return [tmp_path / name for name in ("in.json", "r.rules", "out.so")]


def test_a_formula_gives_types_and_a_derivative_and_is_fused(files):
    graph, rules, library = files
    rules.write_text(SOFTSIGN)
    graphopt.export(softsign_between, (leaf(4, 8), leaf(8)), graph, dynamic=True)
    plain = graphopt.compile(graph, library)
    report = graphopt.compile(graph, library, rules=[rules], verify=True)
    assert report["formulas"] == {"formula.softsign": 1}
    assert report["forward_kernels"] == plain["forward_kernels"] == 1
    assert_agrees(softsign_between, graphopt.load(library), leaf(7, 9), leaf(9))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("(Tensor x) -> (Tensor, Tensor):\n  return x", "has 2 results"),
        ("(Tensor(a!) x) -> Tensor:\n  return x", "cannot have a formula"),
        ("(Tensor x) -> Tensor:\n  x: [n] -> [n + 1]\n  return x + 1", "declared to give"),
        ("(Tensor x) -> Tensor:\n  return y", "'y'"),
    ],
)
def test_a_formula_that_does_not_fit_its_op_is_refused(files, block, message):
    graph, rules, library = files
    use = "formula::f(x)[0]" if "Tensor, Tensor" in block else "formula::f(x)"
    rules.write_text(f"op formula::f{block}\nrule r(x):\n  match sin(x)\n  replace {use}")
    graphopt.export(lambda x: x.sin().sum(), (torch.ones(3),), graph)
    command = [graph, "-o", library, "--rules", rules, "--expect=r=1", "--explain=r"]
    result = run(*command)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr


QUANTIZED = []


@torch.library.custom_op("formula::quantize", mutates_args=())
def quantize(w: Tensor) -> Tensor:
    QUANTIZED.append(w.shape)
    return (w * 64).round().to(torch.int8)


INT8 = """
op formula::quantize(Tensor w) -> Tensor:
    w: [n, k] -> int8[n, k]
    pure
op formula::linear(Tensor x, Tensor w, Tensor b) -> Tensor:
    return linear(x, w.float() / 64, b)
rule int8(x, w, b):
    match   linear(x, w, b)
    replace formula::linear(x, formula::quantize(w), b)
"""


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.square = nn.Linear(16, 512), nn.Linear(512, 512)
        with torch.no_grad():
            for layer in (self.wide, self.square):
                layer.weight.copy_((layer.weight * 64).round() / 64)

    def forward(self, x):
        return self.square(self.square(self.wide(x)).tanh())


def test_a_stored_weight_is_transformed_once_and_dropped(files):
    _, rules, library = files
    model, x, archive = Twice().eval(), torch.randn(3, 16), rules.with_name("m.pt2")
    torch.export.save(torch.export.export(model, (x,)), archive)
    rules.write_text(INT8)
    graphopt.compile(archive, library)
    plain_bytes = library.stat().st_size
    QUANTIZED.clear()
    report = graphopt.compile(archive, library, rules=[rules])
    assert report["folded_weights"] == 2
    assert plain_bytes - library.stat().st_size > 512 * 512 * 2.9
    with torch.no_grad():
        torch.testing.assert_close(graphopt.load(library)(x), model(x))
    assert sorted(QUANTIZED) == [(512, 16), (512, 512)]
    with pytest.raises(graphopt.Error, match="--disable fold_weights"):
        graphopt.load(library, model)


@torch.no_grad()
def test_a_frozen_weight_is_transformed_once_until_it_changes(files):
    rules = files[1]
    rules.write_text(INT8)
    model, x = Twice().eval(), torch.randn(3, 16)
    compiled = torch.compile(model, backend="graphopt", options={"rules": [rules], "freeze": True})
    compiled(x)
    QUANTIZED.clear()
    torch.testing.assert_close(compiled(x), model(x))
    assert QUANTIZED == []
    model.square.weight.neg_()
    torch.testing.assert_close(compiled(x), model(x))
