"""Times custom ops inside a graph: dispatched ones beside eager, native ones beside a C loop."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import graphopt
import measure
import training
from measure import Figures, Settings

CHAIN = 16
DISPATCHED_CASES = [
    f"{size}{how}" for how in ("", ", training") for size in ("2^6", "2^18", "2^22")
]
LLAMA_RULES = Path(__file__).resolve().parents[1] / "examples/native_kernels/llama.rules"

_LIBRARY = torch.library.Library("benchmark", "DEF")
_LIBRARY.define("shift(Tensor x) -> Tensor")
_LIBRARY.define("shift_backward(Tensor dy, Tensor x) -> Tensor")
_LIBRARY.impl("shift", lambda x: x + 1, "CompositeExplicitAutograd")
_LIBRARY.impl("shift_backward", lambda dy, x: dy.add(x, alpha=0), "CompositeExplicitAutograd")
torch.library.register_autograd(
    "benchmark::shift",
    lambda ctx, dy: torch.ops.benchmark.shift_backward(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

_KERNEL = """
#include "graphopt/kernel.h"

__attribute__((noipa)) static void add_one(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = x[i] + 1;
}

int shift(graphopt_kernel_call* call) {
  add_one(call->args[0].tensor->data, call->results[0].data, call->results[0].shape[0]);
  return 0;
}

void repeat(float* x, float* y, int64_t count, int64_t times) {
  for (int64_t i = 0; i < times; ++i) add_one(i % 2 ? y : x, i % 2 ? x : y, count);
}
"""


def _chain(length: int) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        for _ in range(length):
            x = torch.ops.benchmark.shift(x)
        return x

    return run


def _library(length: int, x: Tensor, folder: Path, rules: list[Path]) -> Any:
    graphopt.export(_chain(length), (x,), folder / "in.json")
    graphopt.compile(folder / "in.json", folder / "out.so", rules=rules)
    return graphopt.load(folder / "out.so")


def dispatched_times(case: str, settings: Settings) -> Figures:
    """For each call of an op whose kernel is in Python. In training, its operand is saved."""
    x = torch.randn(2 ** int(case[2:].split(",")[0]), requires_grad="training" in case)
    tangent = torch.randn_like(x)
    with tempfile.TemporaryDirectory() as folder:
        runs = {"eager": _chain(CHAIN), "graphopt": _library(CHAIN, x, Path(folder), [])}

    def step_of(run: Any) -> measure.Step:
        if x.requires_grad:
            return lambda: {"results": torch.autograd.grad(run(x), x, tangent)}
        return lambda: {"results": [run(x)]}

    steps = {system: step_of(run) for system, run in runs.items()}
    measure.check("graphopt", steps["graphopt"](), steps["eager"](), {"results": 0})
    return {k: v / CHAIN for k, v in measure.median_seconds(steps, settings.seconds).items()}


def native_times(case: str, settings: Settings) -> Figures:
    """For each call in a long chain, over which the call from Python is spread."""
    length, x = 1000, torch.zeros(2 ** int(case[2:]))
    with tempfile.TemporaryDirectory() as name:
        source, rules, loop = (Path(name, x) for x in ("shift.c", "shift.rules", "loop.so"))
        source.write_text(_KERNEL)
        rules.write_text(
            'op benchmark::shift(Tensor x) -> Tensor:\n -> x\n kernel shift from "shift.c"'
        )
        library = _library(length, x, Path(name), [rules])
        headers = f"-I{graphopt._cli.library_folder()}/graphopt/include"
        flags = ["-O3", "-march=native", "-shared", "-fPIC", headers]
        subprocess.run([os.environ.get("CC", "gcc"), *flags, source, "-o", loop], check=True)
        repeat = ctypes.CDLL(str(loop)).repeat
    spares = torch.zeros(2, len(x))
    arguments = [ctypes.c_int64(n) for n in (*map(Tensor.data_ptr, spares), len(x), length)]
    steps: dict[str, measure.Step] = {
        "a loop in C": lambda: {"results": [repeat(*arguments)]},
        "graphopt": lambda: {"results": [library(x)]},
    }
    measure.check("graphopt", steps["graphopt"](), {"results": [x + length]}, {"results": 0})
    return {k: v / length for k, v in measure.median_seconds(steps, settings.seconds).items()}


def llama_times(name: str, settings: Settings) -> Figures:
    workload = training.build(name)
    steps = {
        "generated": training.make_step(workload, "graphopt"),
        "C kernels": training.make_step(
            workload, "graphopt", rules=[LLAMA_RULES], expect={"rms_norm": 9, "swiglu": 4}
        ),
    }
    training.check(workload, steps)
    return measure.median_seconds(steps, settings.seconds)
