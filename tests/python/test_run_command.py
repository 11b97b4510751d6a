"""graphopt run."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

from cli import refusal, run


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 6), nn.BatchNorm1d(6).eval()

    def forward(self, ids, scale):
        return (self.norm(self.table(ids).mT) * scale[:, None]).mT, ids.sum()


ARGS = torch.randint(9, (3, 4)), torch.rand(3, 4)
SIZES = ({0: "batch", 1: "length"},) * 2


def report(*arguments):
    result = run("run", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def built(compiled):
    return (model := Scorer()), compiled(model, ARGS, dynamic=SIZES, weights=True)


def test_results_and_gradients_are_eagers(built, tmp_path):
    model, library = built
    inputs = {"ids": torch.randint(9, (5, 2)), "scale": torch.rand(5, 2)}
    safetensors.torch.save_file(inputs, tmp_path / "in")
    command = library, "--inputs", tmp_path / "in"
    report(*command, "-o", tmp_path / "out")
    outputs = model(**inputs)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(outputs[0].sum(), parameters)
    expected = {f"output {n}": x.detach().contiguous() for n, x in enumerate(outputs)}
    expected |= {f"gradient of {name}": x for name, x in zip(names, gradients, strict=True)}
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out"), expected)

    safetensors.torch.save_file(expected, wanted := tmp_path / "wanted")
    assert report(*command, "--compare", wanted)["error"] < 1e-5
    for name, wrong in [("output 0", torch.nan), ("output 0", 9.0), ("output 1", 1)]:
        safetensors.torch.save_file(expected | {name: expected[name] + wrong}, wanted)
        assert f"'{name}' differs" in refusal(1, "run", *command, "--compare", wanted)


def test_seeded_inputs_repeat_and_follow_one_shape(compiled, tmp_path):
    library = compiled(Scorer(), ARGS, dynamic=SIZES)
    for name, seed in zip("abc", (1, 1, 2), strict=True):
        figures = report(library, "--shape=ids=7x2", f"--seed={seed}", "-o", tmp_path / name)
    assert figures["results"]["output 0"] == "f32[7, 2, 6]"
    a, b, c = (safetensors.torch.load_file(tmp_path / name)["output 0"] for name in "abc")
    assert a.isfinite().all()
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


def test_a_profile_names_each_steps_origin(built):
    figures = report(built[1], "--profile", "--repeat=3")
    assert figures["median_ms"] > 0
    assert any("test_run_command.py" in step["origin"] for step in figures["steps"])
    assert "median" in run("run", built[1], "--profile").stdout


def test_bad_arguments_are_named(built, tmp_path):
    library, file = built[1], tmp_path / "in"
    ids, scale = ARGS
    for words, inputs in {
        "lacks 'scale'": {"ids": ids},
        "'other' is not an argument": {"ids": ids, "scale": scale, "other": scale.clone()},
        "expected dtype int64": {"ids": ids.int(), "scale": scale},
        "out of range": {"ids": ids + 9, "scale": scale},
    }.items():
        safetensors.torch.save_file(inputs, file)
        assert words in refusal(2, "run", library, "--inputs", file)
    assert "both an input and the output" in refusal(
        2, "run", library, "--inputs", file, "-o", file
    )
    assert "only forward" in refusal(2, "run", library, "--entry=decode")
    assert "not a library" in refusal(2, "run", file)
    (tmp_path / "short.so").write_bytes(library.read_bytes()[:9000])
    assert "short.so" in refusal(2, "run", tmp_path / "short.so")
