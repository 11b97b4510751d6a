"""export(..., weights=True): the weights travel with the graph."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import graphopt


class Assorted(nn.Module):
    """Has a weight of each kind that needs care."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.sliced = nn.Parameter(torch.randn(4, 8)[1:, 1:7:2])
        self.shifted = nn.Parameter(torch.randn(10)[7:])
        self.narrow = nn.Parameter(torch.randn(3).bfloat16())
        self.register_buffer("expanded", torch.randn(1).expand(3))
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("calls", torch.tensor(2))
        self.register_buffer("mask", torch.tensor([True, False, True]), persistent=False)

    def forward(self, x):
        self.calls += 1
        y = self.second(self.first(self.conv(x).mean((2, 3)))) @ self.sliced + self.shifted
        return torch.cat([y * self.narrow * self.mask + self.expanded * self.calls, self.empty])

    def features(self, x):
        return self.conv(x)


def export_linear(path, model=None):
    graphopt.export(model or nn.Linear(2, 2), torch.ones(2), path, weights=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_library_needs_no_model(compiled):
    model, x = Assorted(), torch.randn(2, 2, 4, 4)
    library = graphopt.load(compiled(model, x, weights=True))
    for _ in range(2):
        found, expected = library(x), model(x)
        torch.testing.assert_close(found, expected)
    found.sum().backward()
    expected.sum().backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(library.weights[name].grad, parameter.grad)


def test_another_method(compiled):
    model, x = Assorted(), torch.randn(2, 2, 4, 4)
    library = graphopt.load(compiled(model, x, weights=True, method="features"))
    torch.testing.assert_close(library(x), model.features(x))


def test_the_file_has_each_weight_once_and_always_the_same_bytes(exported, tmp_path):
    model, x = Assorted(), torch.randn(2, 2, 4, 4)
    document = exported(model, x, weights=True)
    stored = safetensors.torch.load_file(tmp_path / "in.safetensors")
    expected = dict(model.named_parameters()) | dict(model.named_buffers())
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)
    before = contents(tmp_path)
    exported(model, x, weights=True)
    assert contents(tmp_path) == before
    model.calls += 1
    assert exported(model, x, weights=True)["weights"] != document["weights"]


def test_a_function_has_no_weights_to_write(exported, tmp_path):
    assert "weights" not in exported(torch.exp, torch.ones(2), weights=True)
    assert [*contents(tmp_path)] == ["in.json"]


@pytest.mark.parametrize("kind", ["foreign", "edited", "truncated", "text"])
def test_only_an_unedited_file_is_replaced(tmp_path, kind):
    model, file = nn.Linear(2, 2), tmp_path / "model.safetensors"
    export_linear(tmp_path / "model.json", model)
    written = file.read_bytes()
    replacements = {
        "foreign": safetensors.torch.save(model.state_dict(), {"format": "pt"}),
        "edited": written[:-1] + bytes([written[-1] ^ 1]),
        "truncated": written[:-1],
        "text": b"notes",
    }
    file.write_bytes(replacements[kind])
    before = contents(tmp_path)
    with pytest.raises(graphopt.Error, match=r"would replace .*model.safetensors, which graphopt"):
        export_linear(tmp_path / "model.json", model)
    assert contents(tmp_path) == before


def test_export_and_the_command_replace_each_others_files(tmp_path):
    export_linear(tmp_path / "a.json")
    export_linear(tmp_path / "b.json")
    command = ["graphopt", "a.json", "--emit", "json", "-o", "b.json", "--quiet"]
    subprocess.run(command, cwd=tmp_path, check=True)
    first, second = (safetensors.torch.load_file(tmp_path / f"{n}.safetensors") for n in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    export_linear(tmp_path / "b.json", model := nn.Linear(2, 2))
    assert safetensors.torch.load_file(tmp_path / "b.safetensors")["bias"].equal(model.bias)


@pytest.mark.parametrize("existing", [False, True])
def test_both_files_are_replaced_or_neither(tmp_path, monkeypatch, existing):
    if existing:
        export_linear(tmp_path / "in.json")
    before, replace = contents(tmp_path), Path.replace

    def refuse_the_graph(draft, place):
        if place.suffix == ".json":
            raise PermissionError(1, "Operation not permitted")
        return replace(draft, place)

    monkeypatch.setattr(Path, "replace", refuse_the_graph)
    with pytest.raises(PermissionError, match=r"in\.json"):
        export_linear(tmp_path / "in.json")
    assert contents(tmp_path) == before


def test_new_weights_are_no_more_readable_than_their_graph(tmp_path):
    graph, weights = tmp_path / "in.json", tmp_path / "in.safetensors"
    graph.touch(0o600)
    export_linear(graph)
    assert weights.stat().st_mode & 0o777 == 0o600
    weights.chmod(0o640)
    export_linear(graph)
    assert weights.stat().st_mode & 0o777 == 0o640
    assert json.loads(graph.read_text())["weights"]


def test_weights_that_cannot_be_written(tmp_path):
    with pytest.raises(graphopt.Error, match="both the graph and its weights"):
        export_linear(tmp_path / "in.safetensors")
    with pytest.raises(graphopt.Error, match="no place beside it"):
        export_linear(os.devnull)
    with pytest.raises(graphopt.Error, match="'bias' has no values"), torch.device("meta"):
        export_linear(tmp_path / "in.json")
    assert contents(tmp_path) == {}
