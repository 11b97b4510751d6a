"""Makes a library of a sentence encoder, and checks a C++ program's embeddings at many sizes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import graphopt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SHAPES = [(1, 1), (1, 2), (3, 1), (1, 17), (4, 9), (5, 9), (16, 60), (2, 33), (1, 1), (7, 5)]


class Embedder(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor) -> Tensor:
        is_token = ids != 0
        states = self.encoder(ids, attention_mask=is_token).last_hidden_state
        return nn.functional.normalize((states * is_token[..., None]).sum(1))


@torch.no_grad()
def build(encoder: Any, folder: Path) -> Path:
    example, sizes = torch.ones(2, 8, dtype=torch.long), ({0: "batch", 1: "length"},)
    graphopt.export(Embedder(encoder).eval(), example, folder / "embed.json", sizes, weights=True)
    graphopt.compile(folder / "embed.json", folder / "embed.so", flags=["--no-fallback"])
    return folder / "embed.so"


@torch.no_grad()
def largest_error(library: Path, encoder: Any, threads: int) -> float:
    batches = [torch.randint(1, encoder.config.vocab_size, shape) for shape in SHAPES * 3]
    for ids in batches:
        ids[1::2, 1 + ids.size(1) // 2 :] = 0
    lines = [" ".join(map(str, [*ids.shape, *ids.flatten().tolist()])) for ids in batches]
    printed = subprocess.check_output(
        ["embed", str(library), str(threads)],
        input="\n".join(lines),
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # The program has threads of its own.
    )
    errors = [
        torch.tensor([*map(float, line.split())]) - Embedder(encoder)(ids).flatten()
        for line, ids in zip(printed.splitlines(), batches, strict=True)
    ]
    return float(torch.cat(errors).abs().max())


def main(folder: Path) -> None:
    encoder = hf.AutoModel.from_pretrained(NAME, add_pooling_layer=False)
    error = largest_error(build(encoder, folder), encoder, threads=4)
    assert error < 1e-5, f"the embeddings differ from eager's by {error}"
    print(f"{3 * len(SHAPES)} batches on 4 threads are within {error:.1e} of eager's.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
