"""Times 50 rules on large training graphs, and Inductor's pattern matcher on a small one.

Each block of the graph is `x + f(g(x)) * w`, for each pair of ten activations in turn. A rule turns
the blocks of one pair into an addcmul. So all rules start at the same op, half of the blocks are
rewritten, and the others are near misses.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor import pattern_matcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

BY_OUTPUT = ("tanh", "sigmoid")
BY_INPUT = ("gelu", "silu", "mish", "hardswish", "hardsigmoid")
BY_SLOPE = {"sin": "cos", "sinh": "cosh", "expm1": "exp"}
PAIRS = list(itertools.product((*BY_OUTPUT, *BY_INPUT, *BY_SLOPE), repeat=2))
REWRITTEN = PAIRS[::2]
NODES_PER_BLOCK = 9.6


def derivative(op: str, x: str, y: str, n: int) -> Iterator[str]:
    if op in BY_SLOPE:
        yield f"%slope_{y} = aten.{BY_SLOPE[op]}(%{x}) seq {n}"
        yield f"%via_{y} = aten.mul.Tensor(%d_{y}, %slope_{y}) seq {n}"
    else:
        yield f"%via_{y} = aten.{op}_backward(%d_{y}, %{y if op in BY_OUTPUT else x}) seq {n}"


def graph_lines(blocks: int) -> Iterator[str]:
    yield "argument %x0: f32[8, 64]"
    yield from (f"parameter %w{i}: f32[8, 64]" for i in range(blocks))
    for i in range(blocks):
        f, g = PAIRS[i % len(PAIRS)]
        yield f"%g{i} = aten.{g}(%x{i}) seq {4 * i}"
        yield f"%f{i} = aten.{f}(%g{i}) seq {4 * i + 1}"
        yield f"%m{i} = aten.mul.Tensor(%f{i}, %w{i}) seq {4 * i + 2}"
        yield f"%x{i + 1} = aten.add.Tensor(%x{i}, %m{i}) seq {4 * i + 3}"
    yield f"output %x{blocks}\nbackward:\ntangent %d_x{blocks}: f32[8, 64] of 0"
    for i in reversed(range(blocks)):
        f, g = PAIRS[i % len(PAIRS)]
        yield f"%d_w{i} = aten.mul.Tensor(%d_x{i + 1}, %f{i}) seq {4 * i + 2}"
        yield f"%d_f{i} = aten.mul.Tensor(%d_x{i + 1}, %w{i}) seq {4 * i + 2}"
        for line in derivative(f, f"g{i}", f"f{i}", 4 * i + 1):
            yield line.replace(f"%via_f{i}", f"%d_g{i}")
        yield from derivative(g, f"x{i}", f"g{i}", 4 * i)
        yield f"%d_x{i} = aten.add.Tensor(%d_x{i + 1}, %via_g{i})"
        yield f"gradient %w{i} = %d_w{i}"
    yield "gradient %x0 = %d_x0"


def time_graphopt(blocks: int) -> tuple[int, int, float]:
    """The nodes, the hits, and the seconds to rewrite the pair and verify its types."""
    rules = "".join(
        f"rule {f}_{g}(x, w):\n match x + {f}({g}(x)) * w\n replace addcmul(x, {f}({g}(x)), w)\n"
        for f, g in REWRITTEN
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.txt").write_text("\n".join(graph_lines(blocks)))
        Path(folder, "a.rules").write_text(rules)
        flags = ["--rules=a.rules", "--emit=ir", "--report=report.json", "--quiet"]
        subprocess.run(["graphopt", "in.txt", "-o", "out.txt", *flags], cwd=folder, check=True)
        report = json.loads(Path(folder, "report.json").read_text())
    hits = sum(rule["hits"] for rule in report["rules"].values())
    nodes = report["forward_nodes"] + report["backward_nodes"]
    return nodes, hits, report["stage_seconds"]["rewrite"]


def block(pair: tuple[str, str], fused: bool) -> Callable[[Tensor, Tensor], Tensor]:
    f, g = (getattr(torch.ops.aten, name).default for name in pair)
    if fused:
        return lambda x, w: torch.addcmul(x, f(g(x)), w)
    return lambda x, w: x + f(g(x)) * w


def time_inductor(blocks: int) -> tuple[int, float]:
    """It gets only forward, since it leaves a match alone whose interior backward uses."""

    def trace(
        function: Callable[..., Tensor], args: list[Tensor], **_: object
    ) -> torch.fx.GraphModule:
        return make_fx(function)(*args)

    def forward(x: Tensor, weights: list[Tensor]) -> Tensor:
        for pair, weight in zip(itertools.cycle(PAIRS), weights, strict=False):
            x = block(pair, fused=False)(x, weight)
        return x

    patterns = pattern_matcher.PatternMatcherPass()
    with FakeTensorMode():
        x, *weights = (torch.empty(8, 64) for _ in range(blocks + 1))
        for pair in REWRITTEN:
            old, new = block(pair, fused=False), block(pair, fused=True)
            pattern_matcher.register_replacement(old, new, [x, weights[0]], trace, patterns)
        module = make_fx(forward)(x, weights)
        start = time.perf_counter()
        hits = patterns.apply(module.graph)
        return hits, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    sizes = parser.parse_args().nodes
    for size in sizes:
        blocks = round(size / NODES_PER_BLOCK)
        nodes, hits, seconds = time_graphopt(blocks)
        print(f"graphopt  {nodes:>9,} nodes  {hits:>6,} hits  {seconds:7.3f} s", flush=True)
        if size == sizes[0]:
            hits, theirs = time_inductor(blocks)
            ratio = f"{theirs / seconds:.0f}x as long"
            print(f"Inductor  {4 * blocks:>9,} nodes  {hits:>6,} hits  {theirs:7.3f} s  {ratio}")


if __name__ == "__main__":
    main()
