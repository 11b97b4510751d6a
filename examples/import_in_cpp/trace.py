"""Saves a small traced network, for import.cpp to read."""

import sys

import torch
from torch import nn


def save(path: str) -> None:
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.Flatten(2))
    # This is torch.jit.trace, a name that PyTorch 2.16 no longer has.
    torch.jit._trace.trace(model, torch.randn(1, 3, 32, 32)).save(path)


if __name__ == "__main__":
    save(sys.argv[1])
