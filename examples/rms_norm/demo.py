"""Puts a custom RMSNorm op into a Llama whose code stays as it is, and trains it."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import graphopt

HERE = Path(__file__).resolve().parent
RULES = HERE / "rms_norm.rules"


@torch.library.custom_op("demo::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float, rounding: torch.dtype) -> Tensor:
    return weight * nn.functional.rms_norm(x.float(), weight.shape, eps=eps).to(rounding)


def step(model: nn.Module, loss: Callable[[], Tensor]) -> list[Tensor]:
    """The loss, and then the gradients."""
    value = loss()
    return [value.detach(), *torch.autograd.grad(value, list(model.parameters()))]


def main() -> None:
    sys.path.insert(0, str(HERE.parents[1] / "benchmarks"))
    from workloads import llama

    torch.manual_seed(0)
    model, args = llama()
    with tempfile.TemporaryDirectory() as folder:
        print("Capturing the llama workload", flush=True)
        graphopt.export(model, args, Path(folder, "llama.json"))
        command = ["graphopt", "llama.json", "-o", "llama.so", "--rules", str(RULES)]
        command += ["--expect", "rms_norm=9", "--no-fallback"]
        print("$", *command, flush=True)
        subprocess.run(command, cwd=folder, check=True)
        compiled = graphopt.load(Path(folder, "llama.so"), model)

    losses = {"eager": lambda: model(*args), "graphopt": lambda: compiled(*args)}
    expected, found = (step(model, loss) for loss in losses.values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    error = max((a - b).norm() / b.norm() for a, b in zip(found[1:], expected[1:], strict=True))
    print(f"loss: {found[0]:.6f}, and {expected[0]:.6f} in eager")
    print(f"gradients: all {len(found) - 1} agree; the largest relative error is {error:.1e}")

    seconds: dict[str, list[float]] = {name: [] for name in losses}
    for _ in range(10):
        for name, loss in losses.items():
            start = time.perf_counter()
            step(model, loss)
            seconds[name].append(time.perf_counter() - start)
    eager, ours = (1e3 * statistics.median(times) for times in seconds.values())
    print(f"training step: {ours:.0f} ms, and {eager:.0f} ms in eager ({eager / ours:.2f}x)")


if __name__ == "__main__":
    main()
