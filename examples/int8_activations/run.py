"""Stores the activations that a Llama saves for backward as int8, and measures what that costs."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

HERE = Path(__file__).resolve().parent


def measure() -> tuple[float, float]:
    """By what factor the saved bytes fall, and the gradient's relative error."""
    sys.path.insert(0, str(HERE.parents[1] / "benchmarks"))
    from workloads import llama

    torch.manual_seed(0)
    model, args = llama()

    def step(run: Any) -> tuple[Tensor, Tensor]:
        loss = run(*args)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return loss, torch.cat([gradient.flatten() for gradient in gradients])

    expected_loss, expected = step(model)
    saved, errors = [], []
    for name, rules in (("float32", []), ("int8", [HERE / "int8.rules"])):
        reports: list[dict[str, Any]] = []
        options: Any = {"rules": rules, "on_report": reports.append}
        loss, gradient = step(torch.compile(model, backend="graphopt", options=options))
        torch.testing.assert_close(loss, expected_loss)
        saved.append(sum(report["saved_bytes"] for report in reports))
        errors.append(float((gradient - expected).norm() / expected.norm()))
        print(f"{name}: saves {saved[-1] / 1e6:.1f} MB; gradient error {errors[-1]:.1e}")
    return saved[0] / saved[1], errors[1]


if __name__ == "__main__":
    print(f"{measure()[0]:.2f}x fewer bytes")
