"""Trains a small U-Net on Acme's kernels, beside eager. Takes the kernels' library and a target."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS = 20


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(1, 8), block(8, 16)])
        self.middle = block(16, 16)
        self.up = nn.ModuleList([block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            skips.append(layer(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for layer in self.up:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def train(model: nn.Module) -> list[float]:
    """Teaches the model to take the noise out of blobs."""
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(STEPS):
        clean = F.interpolate(torch.randn(8, 1, 4, 4, generator=generator), 16, mode="bicubic")
        noisy = clean + 0.3 * torch.randn(clean.shape, generator=generator)
        loss = F.mse_loss(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(kernels: str, target: str) -> None:
    torch.ops.load_library(kernels)
    torch.manual_seed(0)
    model = UNet()
    expected = train(copy.deepcopy(model))
    calls_before = torch.ops.acme.call_count()
    options = {"target": target, "fallback": False}
    losses = train(torch.compile(model, backend="graphopt", options=options))
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}, as in eager")
    print(f"acme's kernels ran {torch.ops.acme.call_count() - calls_before} times in {STEPS} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
