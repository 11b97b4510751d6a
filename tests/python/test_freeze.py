"""Inference with weights that are folded and packed once."""

import json

import pytest
import torch
from torch import nn

import graphopt


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 80, 5, 2), nn.BatchNorm2d(80), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(80, 160, 3, 2, groups=2), nn.Conv2d(160, 70, 1))
        self.left, self.right = nn.Parameter(torch.randn(70, 3)), nn.Parameter(torch.randn(3, 300))
        self.head = nn.Linear(300, 10)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        features = self.body(self.stem(x)).mean((2, 3))
        return self.head(features @ (self.left @ self.right).tanh()) + self.calls


def frozen(model, **options):
    settings = {"fallback": False, "freeze": True}
    return torch.compile(model, backend="graphopt", options=settings, **options)


def assert_same_as_eager(model, run, x):
    found = run(x)
    model.calls -= 1
    torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_frozen_weights_follow_changes_of_weights_sizes_and_threads():
    model, x = Network().eval(), torch.randn(4, 3, 40, 40)
    run = frozen(model, dynamic=True)
    assert_same_as_eager(model, run, x)
    assert_same_as_eager(model, run, x * 2)
    model.load_state_dict(Network().state_dict())
    assert_same_as_eager(model, run, x)
    model.left.data = torch.randn(70, 3)
    assert_same_as_eager(model, run, x)
    assert_same_as_eager(model, run, torch.randn(7, 3, 23, 23))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        assert_same_as_eager(model, run, x)
    finally:
        torch.set_num_threads(threads)


@torch.no_grad()
def test_what_depends_on_weights_alone_runs_once(compiled, tmp_path, monkeypatch):
    model, x = Network().eval(), torch.randn(4, 3, 40, 40)
    run = graphopt.load(compiled(model, (x,), "--freeze", "--verify"), model)
    products = []
    for trace in (tmp_path / "first.json", tmp_path / "second.json"):
        monkeypatch.setenv("GRAPHOPT_TRACE", str(trace))
        assert_same_as_eager(model, run, x)
        events = json.loads(trace.read_text().rstrip(",\n") + "]")
        products.append(sum(event["name"] == "matmul" for event in events))
    assert products == [3, 2]


@torch.no_grad()
def test_random_numbers_are_not_frozen():
    class Noisy(nn.Linear):
        def forward(self, x):
            return x @ (self.weight + torch.randn_like(self.weight))

    run, x = frozen(Noisy(8, 8)), torch.randn(4, 8)
    assert not torch.equal(run(x), run(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@torch.inference_mode()
def test_other_dtypes(dtype):
    model = nn.Sequential(nn.Linear(600, 130), nn.Linear(130, 1)).to(dtype)
    x = torch.randn(50, 600, dtype=dtype)
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(frozen(model)(x), model(x), rtol=tolerance, atol=tolerance)


def test_training_is_not_frozen():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    run = frozen(model)
    run(x)
    model.weight.data.mul_(2)
    torch.testing.assert_close(run(x), model(x))


@torch.no_grad()
def test_stored_weights_are_read_in_place_until_they_are_asked_for(tmp_path):
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls, self.bias[:2]

    model, x = Counting(30, 40), torch.randn(8, 30)
    model.register_buffer("calls", torch.zeros(()))
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "in.pt2")
    graphopt.compile(tmp_path / "in.pt2", tmp_path / "out.so")
    library = graphopt.load(tmp_path / "out.so")
    torch.testing.assert_close(library(x), model(x))
    for weight in (library.weights["weight"], model.weight):
        weight.mul_(2)
    torch.testing.assert_close(library(x=x), model(x))
    assert library(x)[1].data_ptr() == library.weights["bias"].data_ptr()
