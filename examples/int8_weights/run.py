"""Compiles a .pt2 file with and without int8 weights, and compares the two libraries."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import graphopt

RULES = Path(__file__).with_name("int8.rules")


def measure(rules: Path = RULES) -> tuple[float, float]:
    """The size of the int8 library as a share of the other's, and its relative error."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, 2048) for _ in range(3))).eval()
    x = torch.randn(6, 2, 512)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        archive, plain, small = (Path(folder, name) for name in ("m.pt2", "f32.so", "int8.so"))
        torch.export.save(torch.export.export(model, (x,)), archive)
        graphopt.compile(archive, plain)
        graphopt.compile(archive, small, rules=[rules], expect={"int8": 12})
        error = (graphopt.load(small)(x) - model(x)).norm() / model(x).norm()
        return small.stat().st_size / plain.stat().st_size, float(error)


if __name__ == "__main__":
    print("the library is {:.0%} of the size, and its results are off by {:.1%}".format(*measure()))
