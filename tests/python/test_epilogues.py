"""Pointwise kernels run on the tiles of the product or the convolution before them."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from agreement import leaf, observe


def residual(x, w, b):
    return (F.linear(x, w, b) * b).relu() + x


def two_results(x, w, b):
    y = F.linear(x, w)
    return (y + b).sigmoid(), y.tanh().bfloat16()


def gated(x, w, b):
    return F.silu(F.linear(x, w)) * F.linear(x, w.T, b)


def batched(x, w, b):
    return (x.unflatten(0, (1, -1)).expand(3, -1, -1) @ w.expand(3, -1, -1)).sin() * b


def transposed(x, w, b):
    return F.linear(x, w).T.contiguous().cos() * b[:, None]


def assert_agrees(function, *args, dynamic=False):
    fast = torch.compile(function, backend="graphopt", dynamic=dynamic, options={"fallback": False})
    expected, found = observe(function, args)[0], observe(fast, args)[0]
    for ours, theirs in zip(
        *(torch.utils._pytree.tree_leaves(x) for x in (found, expected)), strict=True
    ):
        if theirs is None:
            continue
        scale = float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
        share = 1e-2 if theirs.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(ours, theirs, rtol=0, atol=share * scale, equal_nan=True)


@pytest.mark.parametrize("function", [residual, two_results, gated, batched, transposed])
@pytest.mark.parametrize("threads", [2, 64])
def test_after_a_product(function, threads, monkeypatch):
    if threads > 2:
        monkeypatch.setenv("GRAPHOPT_SIMULATED_THREADS", str(threads))
    weight = (torch.randn(600, 600) / 25).requires_grad_()
    for rows in (301, 3):
        assert_agrees(function, leaf(rows, 600), weight, leaf(600), dynamic=True)


def test_after_a_product_whose_sum_is_divided():
    assert_agrees(
        lambda a, b, c: (a @ b * c).tanh(),
        leaf(9, 30000),
        leaf(30000, 17),
        leaf(17).detach().div(200).requires_grad_(),
    )


CONVOLUTIONS = {
    "pointwise": (1, {}),
    "strided": (3, {"stride": 2, "padding": 1}),
    "Winograd": (3, {"padding": 1}),
    "grouped": (3, {"padding": 1, "groups": 2}),
    "depthwise": (5, {"padding": 2, "groups": 96}),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_after_a_convolution(kind):
    size, settings = CONVOLUTIONS[kind]
    step = settings.get("stride", 1)

    def block(x, w, scale):
        x = x.sin()
        return (F.conv2d(x, w, **settings) * scale + x[..., ::step, ::step]).tanh()

    weight = (torch.randn(96, 96 // settings.get("groups", 1), size, size) / 30).requires_grad_()
    assert_agrees(block, leaf(2, 96, 21, 19), weight, leaf(96, 1, 1))


class InvertedResidual(nn.Module):
    def __init__(self, size, stride, keeps):
        super().__init__()
        self.widen, self.narrow = nn.Conv2d(16, 88, 1), nn.Conv2d(88, 16, 1)
        self.mix, self.keeps = nn.Conv2d(88, 88, size, stride, size // 2, groups=88), keeps

    def forward(self, x):
        wide = F.relu6(self.widen(x.sin()))
        mixed = self.mix(wide)
        return self.narrow((mixed + wide if self.keeps else mixed).tanh())


@torch.no_grad()
@pytest.mark.parametrize(("size", "stride", "keeps"), [(3, 1, False), (5, 2, False), (3, 1, True)])
def test_a_depthwise_convolution_computes_its_source_line_by_line(
    size, stride, keeps, tmp_path, monkeypatch
):
    model, x = InvertedResidual(size, stride, keeps), torch.randn(3, 16, 101, 75)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "in.pt2")
    graphopt.compile(tmp_path / "in.pt2", tmp_path / "out.so")
    library = graphopt.load(tmp_path / "out.so")
    torch.testing.assert_close(library(x), model(x))
    monkeypatch.setenv("GRAPHOPT_SIMULATED_THREADS", "5")
    library(x)
    monkeypatch.setenv("GRAPHOPT_TRACE", str(tmp_path / "trace.json"))
    torch.testing.assert_close(library(x), model(x))
    events = json.loads((tmp_path / "trace.json").read_text().rstrip(",\n") + "]")
    forks = [event["args"]["forks"] for event in events if event["name"] == "convolution"]
    assert forks == [int(keeps), 1, 1]


@torch.no_grad()
def test_it_may_run_again_when_winograd_meets_an_infinity():
    def block(x, w, shortcut):
        return (F.conv2d(x, w, padding=1) + shortcut.exp()).clamp(-9, 9).mean((2, 3))

    x = torch.randn(2, 64, 20, 20)
    x[1, 3, 7, 7] = math.inf
    assert_agrees(block, x, torch.randn(64, 64, 3, 3) / 24, torch.randn(2, 64, 20, 20))


@torch.no_grad()
def test_it_takes_neither_a_step_nor_memory_of_its_own(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 8))
    x = torch.randn(512, 64)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "in.pt2")
    report = graphopt.compile(tmp_path / "in.pt2", tmp_path / "out.so")
    assert report["arena_bytes"] == 512 * 2048 * 4
    monkeypatch.setenv("GRAPHOPT_SIMULATED_THREADS", "8")
    monkeypatch.setenv("GRAPHOPT_TRACE", str(tmp_path / "trace.json"))
    torch.testing.assert_close(graphopt.load(tmp_path / "out.so")(x), model(x))
    events = json.loads((tmp_path / "trace.json").read_text().rstrip(",\n") + "]")
    steps = [(event["name"], event["args"]["workers"]) for event in events]
    assert steps == [("matmul", 8), ("kernel_0", 1), ("matmul", 8)]
