"""Writes valid files of each kind, for the fuzzer to start from, into the given folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import graphopt

ROOT = Path(__file__).resolve().parents[2]

MODELS = [
    (nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Dropout()), (2, 4)),
    (nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2)), (2, 2, 6, 6)),
    (lambda x: torch.cat([x[1:], x.T.flip(0)[:1, :1].expand(2, x.shape[1])]).amax(0), (5, 4)),
    (lambda x: x[x > 0].sum() * torch.tensor([1.0, 2.0]), (5,)),
    (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (3,)),
    (lambda x: x.mul_(2).unfold(0, 2, 1).sort().values, (4,)),
]


def main():
    folders = {kind: Path(sys.argv[1], kind) for kind in ("json", "ir", "rules", "target")}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    for n, (model, sizes) in enumerate(MODELS):
        graph = folders["json"] / f"{n}.json"
        graphopt.export(model, (torch.randn(sizes),), graph, dynamic=True)
        command = ["graphopt", graph, "--emit=ir", "-o", folders["ir"] / f"{n}.ir", "--quiet"]
        subprocess.run(command, check=True)
    for kind in ("rules", "target"):
        for example in ROOT.glob(f"examples/*/*.{kind}"):
            shutil.copy(example, folders[kind])


if __name__ == "__main__":
    main()
