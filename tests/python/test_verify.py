"""--verify runs the user's own file, several times in a row, and at several sizes."""

import json

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import graphopt
from cli import refusal, run, succeed

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verified_error(*arguments):
    succeed(*arguments, "-o", "out.so", "--verify", "--report=report.json")
    with open("report.json") as report:
        return json.load(report)["verified_error"]


def blame(rule, *arguments):
    with open("wrong.rules", "w") as rules:
        rules.write(rule)
    flags = ["--rules=wrong.rules", "--expect=wrong=1", "--verify"]
    return refusal(1, *arguments, "-o", "out.so", *flags)


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        before = self.total.sin()
        self.total.add_(x.sum(0))
        return x + before


def saved(kind, model, x):
    if kind == "scripted":
        torch.jit._script.script(model).save("model.pt")
        return "model.pt", "--shape=0=N~4x3"
    if kind == "json":
        graphopt.export(model, (x,), "model.json", dynamic=({0: "n"},))
        return ("model.json",)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim("n")},))
    torch.export.save(program.run_decompositions() if kind == "functional" else program, "m.pt2")
    return ("m.pt2",)


@pytest.mark.parametrize("kind", ["scripted", "exported", "functional"])
def test_a_rule_that_is_right_only_for_the_initial_state_is_found(kind):
    arguments = saved(kind, Accumulating(), torch.ones(4, 3))
    assert verified_error(*arguments) < 1e-5
    error = blame("rule wrong(x):\n match sin(x)\n replace x * 2", *arguments)
    assert "rule 'wrong'" in error
    assert "output 0 in call " in error


def test_state_is_carried_on_in_a_graph_too():
    class Climbing(Accumulating):
        def forward(self, x):
            low = self.total.clamp(max=2.0)  # Made-up state starts between 0.5 and 1.5.
            self.total.add_(1)
            return x + low

    arguments = saved("json", Climbing(), torch.ones(4, 3))
    rule = "rule wrong(x):\n match clamp(x, max=2.0)\n replace x * 1.0"
    assert "in call 3" in blame(rule, *arguments)


class Averaging(nn.Module):
    def forward(self, x):
        return x.mean(0)


@pytest.mark.parametrize("kind", ["scripted", "exported", "json"])
def test_a_rule_that_is_right_only_at_the_example_sizes_is_found(kind):
    rule = "rule wrong(x):\n match mean(x, [0])\n replace sum(x, [0]) / 4"
    error = blame(rule, *saved(kind, Averaging(), torch.ones(4, 3)))
    assert "rule 'wrong'" in error
    assert " = 5 differs" in error


def scaled(module, args: tuple[Tensor, list[Tensor], int], out: tuple[Tensor, int]):
    return out[0] * 3, out[1]


class Talkative(nn.Module):
    def forward(self, x: Tensor, more: list[Tensor], times: int = 2):
        print("called")
        assert x.size(0) % 2 == 0
        x.add_(more[0])
        return x * times, x.size(0)


def test_a_script_runs_with_its_hooks_and_prints_nothing():
    model = Talkative()
    model.register_forward_hook(scaled)
    torch.jit._script.script(model).save("model.pt")
    flags = ["--shape=x=N~4", "--shape=more.0=1", "--verify", "--emit=ir", "-q"]
    result = run("model.pt", "-o", "-", *flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert "called" not in result.stdout


def test_the_file_is_the_reference_and_not_its_reading():
    """A trace has the dtypes that its numbers had in Python; the file computes in float64."""

    class Wrapping(nn.Module):
        def forward(self, x):
            return (x + 2**24) * 1.0 - 2**24

    torch.jit._trace.trace(Wrapping(), torch.ones(64, dtype=torch.long)).save("model.pt")
    assert "without any rule" in refusal(1, "model.pt", "-o", "-", "--shape=0=64", "--verify")


def test_control_flow_and_sizes_from_the_data_are_run():
    class Choosing(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                top = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t * t.shape[0], (x,))
            _, grown = torch.while_loop(
                lambda i, _: i < 3, lambda i, t: (i + 1, t * 2), (torch.tensor(0), x)
            )
            return {"top": top, "rest": (x[x > 0], None, x.shape[0] // 2, grown.split(1, 1))}

    assert verified_error(*saved("exported", Choosing(), torch.ones(4, 3))) < 1e-5
