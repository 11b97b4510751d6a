"""Merges a Llama's sibling linear layers with a C++ plugin."""

import collections
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

HERE = Path(__file__).resolve().parent


def count_products() -> list[int]:
    """The matrix products of a training step, without the plugin and with it."""
    sys.path.insert(0, str(HERE.parents[1] / "benchmarks"))
    from workloads import llama

    plugin = Path(shutil.which("graphopt") or "").parents[1] / "lib" / "libmerge_products.so"
    torch.manual_seed(0)
    model, args = llama()

    def step(run: Any) -> tuple[Tensor, ...]:
        loss = run(*args)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    expected = step(model)
    counts = []
    for plugins in ([], [plugin]):
        reports: list[dict[str, Any]] = []
        options: Any = {"plugins": plugins, "on_report": reports.append}
        found = step(torch.compile(model, backend="graphopt", options=options))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        routines = collections.Counter[str]()
        for report in reports:
            routines.update(report["routines"])
        counts.append(routines["matmul"] + 3 * routines["projected_loss"])
    return counts


if __name__ == "__main__":
    before, after = count_products()
    print(f"{before} matrix products become {after}; the loss and the gradients agree with eager")
