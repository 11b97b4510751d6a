"""Trains for 10,000 steps on sizes that keep changing, and reports the resident memory."""

import random
import resource
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

_STEPS = 10_000
_REPORTS = 10
_ALLOWED_GROWTH_MIB = 4


class _Model(nn.Module):
    """A convolution, attention, products, and a size from the data."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(8, 32, 3, padding=1)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.block(self.convolution(x).mT)
        return y[x[:, 0] > 0].square().sum() / y.numel()


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main() -> int:
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    model, chance = _Model(), random.Random(0)
    compiled = torch.compile(
        model, backend="graphopt", dynamic=True, fullgraph=True, options={"fallback": False}
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    resident = []
    for step in range(1, _STEPS + 1):
        optimizer.zero_grad()
        compiled(torch.randn(chance.randint(2, 15), 8, chance.randint(9, 200))).backward()
        optimizer.step()
        if step % (_STEPS // _REPORTS) == 0:
            resident.append(_resident_mib())
            print(f"step {step}: {resident[-1]:.1f} MiB", flush=True)
    # The pool of memory rises and falls with the sizes, so only the peaks are compared.
    half = _REPORTS // 2
    return int(max(resident[half:]) > max(resident[:half]) + _ALLOWED_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
