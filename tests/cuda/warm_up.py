"""Compiles the runtime for this GPU once, which the trial's processes would otherwise all do."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import graphopt


def every_routine(x, w, q, target):
    attended = [F.scaled_dot_product_attention(*[q.to(t)] * 3) for t in (torch.bfloat16, q.dtype)]
    loss = F.cross_entropy(F.linear(x, w), target)
    return loss, x @ x.T, F.conv2d(q, q), x.sort().values, *attended


def main():
    tensors = [torch.randn(s, requires_grad=True) for s in ((300, 8), (1024, 8), (2, 2, 8, 8))]
    flags = ["--target=cuda", f"--arch={'native' if torch.cuda.is_available() else 'sm_90'}"]
    with tempfile.TemporaryDirectory() as folder:
        graphopt.export(every_routine, (*tensors, torch.arange(300)), Path(folder, "in.json"))
        graphopt.compile(Path(folder, "in.json"), Path(folder, "out.so"), flags=flags)


if __name__ == "__main__":
    main()
