"""torch.compile, graphopt.load, a GPU's own capture and its benchmark, on the emulation."""

import contextlib
import copy
import io
import os
import tempfile
import threading
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import bench
import graphopt
import machines
from graphopt._cli import run_cli

FLAGS = ["--target=cuda", "--arch=sm_90", "--no-fallback", "--quiet"]
OPTIONS = {"target": "cuda", "arch": "sm_90", "fallback": False}


def step(run, *tensors):
    loss = run(*tensors).square().mean()
    return [loss, *torch.autograd.grad(loss, [x for x in tensors if x.requires_grad])]


def compiles_at_any_size():
    def function(x, w, n):
        return (x @ w).softmax(-1) * n

    fast = torch.compile(function, backend="graphopt", dynamic=True, options=OPTIONS)
    w = torch.randn(8, 12, requires_grad=True)
    for rows in (4, 7):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(
            step(fast, x, w, torch.tensor(rows)), step(function, x, w, torch.tensor(rows))
        )
        torch.testing.assert_close(fast(x, w.detach(), rows), function(x, w.detach(), rows))


def goes_through_autograds_wrappers_for_a_write():
    def function(x):
        return x.mul_(2).sin()

    fast = torch.compile(function, backend="graphopt", options=OPTIONS)
    x = torch.randn(5, requires_grad=True)
    torch.testing.assert_close(
        *(step(lambda x, f=f: f(y := x * 1) + y, x) for f in (fast, function))
    )


def takes_a_graph_that_was_captured_on_a_gpu():
    def function(x, kernel, scale):
        x = F.batch_norm(F.conv2d(x, kernel), None, None, training=True)
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x.tanh(), is_causal=True) * scale

    shapes = (2, 3, 6, 6), (4, 3, 3, 3)
    with FakeTensorMode():
        fakes = [torch.randn(sizes, device="cuda", requires_grad=True) for sizes in shapes]
        fakes.append(torch.ones(()))
    graphopt.export(function, fakes, "in.json")
    assert "attention_gradient x1" in run_cli(["in.json", "-o", "out.so", *FLAGS[:-1]])
    tensors = [*(torch.randn(sizes, requires_grad=True) for sizes in shapes), torch.tensor(2.0)]
    torch.testing.assert_close(
        step(graphopt.load("out.so"), *tensors), step(function, *tensors), rtol=1e-4, atol=1e-4
    )


def brings_stored_weights_along_and_serves_threads():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)).eval(), torch.randn(3, 4)
    torch.export.save(torch.export.export(copy.deepcopy(model), (x,)), "model.pt2")
    run_cli(["model.pt2", "-o", "stored.so", *FLAGS])
    loaded, results = graphopt.load("stored.so"), []
    threads = [threading.Thread(target=lambda: results.append(loaded(x))) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close(results, [model(x).detach()] * 4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.embedding(tokens).tanh()), tokens)


def benchmarks_a_model_with_tied_weights(machine):
    model, arguments = Tied(), (torch.arange(6),)
    graphopt.export(model, arguments, "benchmark-tied.json")
    run_cli(["benchmark-tied.json", "-o", "benchmark-tied.so", *FLAGS])
    file = Path("benchmark-tied.pt2").resolve()
    torch.export.save(torch.export.export(model, arguments), file)
    with contextlib.redirect_stdout(io.StringIO()) as table:
        bench.report(machine, [file], ("eager", "graphopt"), seconds=0.01)
    assert "| tied | one by one |" in table.getvalue()
    assert "| tied | as a CUDA graph |" in table.getvalue()


def main():
    machine = machines.Emulation()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        compiles_at_any_size()
        goes_through_autograds_wrappers_for_a_write()
        takes_a_graph_that_was_captured_on_a_gpu()
        brings_stored_weights_along_and_serves_threads()
        benchmarks_a_model_with_tied_weights(machine)


if __name__ == "__main__":
    main()
