"""--train gives a file without a backward the gradients that eager has."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch import nn

import graphopt
from agreement import assert_agrees, leaf
from cli import refusal, succeed
from conformance.rewrites import Reversed
from conftest import ROOT
from workloads import Loss

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Stopping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.last.bias.requires_grad_(False)

    def forward(self, x):
        h = self.norm(self.first(x)).relu_()
        with torch.no_grad():
            scale = h.abs().mean() + 1
        return self.last(h / scale + h.detach().sin())


def save_exported(model, args, path, dynamic):
    shapes = [{0: torch.export.Dim("rows", min=2)}] if dynamic else None
    torch.export.save(torch.export.export(model, args, dynamic_shapes=shapes), path)
    return []


def save_scripted(model, _args, path, dynamic):
    torch.jit._script.script(model).save(path)
    return ["--shape=0=Nx4" if dynamic else "--shape=0=5x4"]


def save_forward(model, args, path, dynamic):
    with torch.no_grad():
        graphopt.export(model, args, path, [{0: "rows"}] if dynamic else False)
    return []


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("save", [save_exported, save_scripted, save_forward])
def test_each_format_trains_as_the_model_does(tmp_path, save, dynamic):
    model, file, library = Stopping(), tmp_path / "model.pt2", tmp_path / "out.so"
    own = copy.deepcopy(model)
    flags = save(own, (leaf(5, 4),), file, dynamic)
    succeed(file, "--train", "--verify", "-o", library, *flags)
    loaded = graphopt.load(library, own if save is save_forward else None)
    assert_agrees(model, loaded, leaf(9 if dynamic else 5, 4))
    weights = loaded.weights or own.state_dict(keep_vars=True)
    found = {name: weights[name].grad for name, _ in model.named_parameters()}
    torch.testing.assert_close(found, {name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(weights["norm.running_var"], model.norm.running_var)
    assert len(loaded.parameters()) == (0 if save is save_forward else 5)


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell = nn.Linear(4, 6), nn.GRUCell(6, 3)

    def forward(self, x):
        y = self.first(x)
        y[:, 1] = 0
        y[:, 2] = x[:1, 0]
        y.t()[:2] += x[:, 1]
        y[:, 3:].relu_()
        return self.cell(y)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("save", [save_exported, save_scripted, save_forward])
def test_writes_to_views_train_as_in_eager(tmp_path, save, dynamic):
    model, file, library = Writing(), tmp_path / "model.pt2", tmp_path / "out.so"
    succeed(file, "--train", "-o", library, *save(model, (leaf(5, 4),), file, dynamic))
    loaded = graphopt.load(library, model if save is save_forward else None)
    assert_agrees(model, loaded, leaf(9 if dynamic else 5, 4))


def test_a_write_through_detach_in_a_pt2_file_is_refused(tmp_path):
    model = nn.Identity()
    model.forward = clamped_through_detach
    save_exported(model, (leaf(5),), tmp_path / "m.pt2", dynamic=False)
    assert "through detach" in refusal(3, tmp_path / "m.pt2", "--train", "-o", tmp_path / "out.so")


def small_bert():
    config = hf.BertConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=48, num_attention_heads=4,
        vocab_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    return Loss(hf.BertForMaskedLM(config)), (torch.randint(64, (2, 9)), torch.randint(64, (2, 9)))


def resnet18():
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[8, 16, 24, 32], embedding_size=8
    )
    model = Loss(hf.ResNetForImageClassification(config)).double()
    return model, (torch.randn(4, 3, 64, 64).double(), torch.randint(2, (4,)))


@pytest.mark.parametrize("build", [small_bert, resnet18])
def test_a_model_trains_from_its_pt2_file(tmp_path, build):
    model, args = build()
    model(*args).backward()
    torch.export.save(torch.export.export(model, args), tmp_path / "model.pt2")
    succeed(tmp_path / "model.pt2", "--train", "--no-fallback", "-o", tmp_path / "out.so")
    loaded = graphopt.load(tmp_path / "out.so")
    loaded(*args).backward()
    expected = dict(model.named_parameters(remove_duplicate=False))
    found = {name: x.grad for name, x in loaded.weights.items() if x.requires_grad}
    assert len(found) == len([*model.parameters()])
    torch.testing.assert_close(found, {name: expected[name].grad for name in found})


def test_a_branch_is_differentiated(tmp_path):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda x, w: (x * w).sin(), lambda x, w: x.exp(), (x, w))

    save_forward(function, (leaf(5), leaf(5)), tmp_path / "in.json", dynamic=False)
    succeed(tmp_path / "in.json", "--train", "-o", tmp_path / "out.so")
    x = torch.rand(5, requires_grad=True)
    assert_agrees(function, graphopt.load(tmp_path / "out.so"), x, leaf(5))


def clamped_without_gradient(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(0, 1)
    return y * x


def clamped_through_detach(x):
    y = x * 2
    y[1:].detach().clamp_(0, 1)
    return y * x


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        (lambda x: Reversed.apply(x * 2), 3, "as in an autograd.Function"),
        (clamped_without_gradient, 3, "a write under no_grad"),
        (clamped_through_detach, 3, "through detach"),
        (lambda x: torch.igamma(x, x), 3, "cannot differentiate forward node igamma"),
        (lambda x: x.argmax(), 2, "there is nothing to train"),
    ],
)
def test_a_gradient_that_would_not_be_eagers_is_refused(tmp_path, function, status, message):
    save_forward(function, (leaf(5),), tmp_path / "in.json", dynamic=False)
    assert message in refusal(status, tmp_path / "in.json", "--train", "-o", tmp_path / "out.so")


def test_a_graph_that_was_optimized_for_inference_is_refused(tmp_path):
    save_forward(lambda x: x.detach() * x, (leaf(5),), tmp_path / "in.json", dynamic=False)
    succeed(tmp_path / "in.json", "--emit=json", "-o", tmp_path / "out.json")
    message = refusal(3, tmp_path / "out.json", "--train", "-o", tmp_path / "out.so")
    assert "optimized for inference" in message


def test_derived_gradients_agree_with_autograd_on_a_slice_of_the_op_suite():
    command = [sys.executable, "-m", "conformance", "/fp32", "--compiler=derived", "--slice=40"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert float(run.stdout.splitlines()[-1].split("|")[-3].strip(" %")) >= 90
