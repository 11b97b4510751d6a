"""Rules over modules bind arguments and attributes by name, and miss what they leave out."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphopt
from agreement import assert_agrees, leaf
from cli import succeed


@pytest.fixture(params=["backend", "export", "text"])
def outcome(request, tmp_path):
    """Checks the rewritten model against eager, and returns the report of rule r."""

    def rewrite(model, rule, *args):
        graph, rules, library = (tmp_path / name for name in ("in.json", "r.rules", "out.so"))
        rules.write_text(rule)
        reports = []
        if request.param == "backend":
            options = {"rules": [rules], "explain": ["r"], "on_report": reports.append}
            fast = torch.compile(model, backend="graphopt", options=options)
        else:
            graphopt.export(model, args, graph)
            if request.param == "text":
                succeed(graph, "-o", graph := tmp_path / "in.ir", "--emit=ir", "--opset=whole")
            reports.append(graphopt.compile(graph, library, rules=[rules], explain=["r"]))
            fast = graphopt.load(library, model)
        assert_agrees(model, fast, *args)
        return reports[0]["rules"]["r"]

    return rewrite


class Gate(nn.Module):
    def __init__(self, slope=1.5):
        super().__init__()
        self.slope = slope

    def forward(self, gate, up, pair=None, *, shift=0.25):
        y = up * F.silu(gate * self.slope) + shift
        return y if pair is None else y * pair[0] + pair[1]


class Around(nn.Module):
    def __init__(self, call=lambda gate, a, b: gate(a.sin(), b)):
        super().__init__()
        self.gate, self.call = Gate(), call

    def forward(self, a, b):
        return self.call(self.gate, a, b).cos()


def gate_rule(operands, more="", place='class "Gate"', tail=""):
    return f"""
rule r(g, u, slope: Scalar, shift: Scalar{more}):
    match   module({operands}, slope=slope, shift=shift)
    in      {place}
    replace (silu(g * slope) * u + shift){tail}
"""


CALLS = {
    "by position": lambda gate, a, b: gate(a.sin(), b),
    "by name": lambda gate, a, b: gate(up=b * 2, gate=a, shift=2.0),
    "one tensor twice": lambda gate, a, b: gate(a, a) + b,
    "twice in a row": lambda gate, a, b: gate(gate(a, b), b),
    "after a write": lambda gate, a, b: gate(a.sin().add_(b), b),
    "in a checkpoint": lambda gate, a, b: torch.utils.checkpoint.checkpoint(
        gate, a.sin(), b, use_reentrant=False
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_arguments_and_attributes_bind_by_name(outcome, call):
    found = outcome(Around(CALLS[call]), gate_rule("gate=g, up=u"), leaf(4, 8), leaf(4, 8))
    assert found["hits"] == (2 if call == "twice in a row" else 1), found


def test_a_tuple_is_taken_apart_and_must_be_taken(outcome):
    model, args = Around(lambda gate, a, b: gate(a, b, (a.cos(), b.exp()))), (leaf(4), leaf(4))
    rule = gate_rule("gate=g, up=u, pair=[c, s]", ", c, s", tail=" * c + s")
    assert outcome(model, rule, *args)["hits"] == 1
    torch.compiler.reset()
    (miss,) = outcome(model, gate_rule("gate=g, up=u"), *args)["misses"]
    assert "does not take the module's argument 'pair.0'" in miss


def test_the_root_module_has_its_class(outcome):
    assert outcome(Gate(), gate_rule("gate=g, up=u"), leaf(4), leaf(4))["hits"] == 1


def test_positions_that_the_signature_and_the_formula_order_differently_are_an_error(outcome):
    with pytest.raises(
        RuntimeError, match=r"module\(gate=g, up=u, ...\) for the signature's order"
    ):
        outcome(Around(), gate_rule("g, u"), leaf(4), leaf(4))


def test_a_type_selects_among_calls_and_names_their_sizes(outcome):
    rule = gate_rule("gate=g, up=u", tail=".view([n])").replace("r(g,", "r(g: [n],")
    assert outcome(Around(), rule, leaf(4), leaf(4))["hits"] == 1
    torch.compiler.reset()
    assert "does not fit" in outcome(Around(), rule, leaf(2, 4), leaf(2, 4))["misses"][0]


def test_a_constant_must_be_the_modules(outcome):
    rule = gate_rule("gate=g, up=u, training=False")
    assert (
        "training of the module is True" in outcome(Around(), rule, leaf(4), leaf(4))["misses"][0]
    )


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_hook_is_a_miss(outcome, kind):
    model = Around()
    hooks = {
        "forward_hook": lambda m, args, y: y * 2,
        "forward_pre_hook": lambda m, args: args[::-1],
    }
    getattr(model.gate, f"register_{kind}")(hooks[kind])
    assert "has a hook" in outcome(model, gate_rule("gate=g, up=u"), leaf(4), leaf(4))["misses"][0]


@pytest.mark.parametrize("outcome", ["backend", "export"], indirect=True)
def test_module_rules_work_in_a_group(outcome):
    rules = """
group transposed:
    rule r(x, w, b):
        match   module(input=x, weight=w, bias=b)
        in      "0"
        replace w @ x.T + b.unsqueeze(1)
    rule leave(x, w, b):
        match   module(x, weight=w, bias=b)
        in      "2"
        replace x.T @ w.T + b
"""
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
    assert outcome(model, rules.replace('"0"', '"none"'), leaf(5, 4))["hits"] == 0
    torch.compiler.reset()
    assert outcome(model, rules, leaf(5, 4))["hits"] == 1


def backend(model, tmp_path, rule, reports):
    (tmp_path / "r.rules").write_text(rule)
    options = {"rules": [tmp_path / "r.rules"], "explain": ["r"], "on_report": reports.append}
    return torch.compile(model, backend="graphopt", options=options)


def test_an_attribute_that_only_the_rule_reads_is_guarded(tmp_path):
    model, x = nn.Sequential(nn.Tanh()), leaf(4)
    rule = 'rule r(x, k: Scalar):\n  match module(x, gain=k)\n  in class "Tanh"\n  replace x * k'
    fast = backend(model, tmp_path, rule, [])
    for model[0].gain in (2.0, 3.0):
        torch.testing.assert_close(fast(x), x * model[0].gain)


class Broken(nn.Module):
    def forward(self, x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()


def test_a_part_of_a_module_is_a_miss(tmp_path):
    reports, rule = (
        [],
        'rule r(x):\n  match module(x)\n  in class "Broken"\n  replace x.sin().cos()',
    )
    assert_agrees(Broken(), backend(Broken(), tmp_path, rule, reports), leaf(4))
    assert [x["rules"]["r"]["hits"] for x in reports] == [0, 0]
    assert "only a part" in reports[0]["rules"]["r"]["misses"][0]


def test_long_text_in_a_module_stays_out_of_its_graph(exported):
    model = Gate()
    model.mode, model.token, model.path = "fast", "hf_" + "a" * 34, "/data/model"
    (root,) = exported(model, (leaf(4), leaf(4)))["modules"]
    assert root["attributes"] == {
        "training": True,
        "slope": {"float": 1.5},
        "mode": {"string": "fast"},
    }


@pytest.mark.parametrize("pattern", ['module()\n  in class "Sequential"', "linear(_, _, _)"])
def test_a_rule_can_ask_for_recomputation(tmp_path, pattern):
    inner = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.0), nn.Linear(64, 8))
    model, reports = Around(lambda gate, a, b: gate(a) * b), []
    model.gate = inner
    for rule in (
        "rule r(x):\n  match erf(x)\n  recompute",
        f"rule r():\n  match {pattern}\n  recompute",
    ):
        torch.compiler.reset()
        assert_agrees(model, backend(model, tmp_path, rule, reports), leaf(32, 8), leaf(32, 8))
    plain, recomputing = (report["saved_bytes"] for report in reports)
    assert plain - recomputing >= 32 * 64 * 4


SLOPED = """
rule r(g, u, slope: Scalar):
    match   module(gate=g, up=u, slope=slope)
    in      class "Gate"
    replace u * silu(g * slope) + 0.25
"""


def test_a_tensor_under_a_second_name_must_be_taken_too(outcome):
    model = Around(lambda gate, a, b: gate(a, b, pair=(a, b)))
    report = outcome(model, SLOPED, leaf(3, 4), leaf(3, 4))
    assert report["hits"] == 0
    assert "argument 'pair.0'" in report["misses"][0]


def test_a_global_hook_is_a_miss(outcome):
    def tripled(module, _, result):
        return result * 3 if isinstance(module, Gate) else None

    with nn.modules.module.register_module_forward_hook(tripled):
        assert outcome(Around(), SLOPED, leaf(3, 4), leaf(3, 4))["hits"] == 0


def test_an_attribute_is_read_at_each_call(outcome):
    def twice(gate, a, b):
        y = gate(a, b)
        gate.slope = 3.0
        y = gate(y, b)
        gate.slope = 1.5
        return y

    assert outcome(Around(twice), SLOPED, leaf(3, 4), leaf(3, 4))["hits"] == 2
