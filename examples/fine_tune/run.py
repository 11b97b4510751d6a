"""Makes a library of a whole AdamW step, and checks a C++ program that stops and resumes."""

import copy
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import graphopt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 24
Batch = tuple[Tensor, Tensor]


class Classifier(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, 2)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        states = self.encoder(ids).last_hidden_state
        return nn.functional.cross_entropy(self.head(states.mean(1)), labels)


def adamw(model: nn.Module) -> torch.optim.AdamW:
    matrices = [x for x in model.parameters() if x.ndim > 1]
    vectors = [x for x in model.parameters() if x.ndim == 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])


def made_up_batch(step: int, vocabulary: int) -> Batch:
    """A sentence's label is the half of the vocabulary that its tokens come from."""
    labels, half = torch.randint(2, (4 + step % 3,)), vocabulary // 2
    return torch.randint(half, (len(labels), 12 + step % 5)) + half * labels[:, None], labels


def eager_step(model: nn.Module, optimizer: torch.optim.AdamW, step: int, batch: Batch) -> float:
    for group in optimizer.param_groups:
        group["lr"] = 1e-4 * min((step + 1) / 4, 1) * (1 + math.cos(math.pi * step / STEPS)) / 2
    optimizer.zero_grad()
    (loss := model(*batch)).backward()
    optimizer.step()
    return float(loss.detach())


def train_in_cpp(folder: Path, first: int, batches: list[Batch]) -> list[float]:
    numbers = [[*ids.shape, *ids.flatten().tolist(), *labels.tolist()] for ids, labels in batches]
    command = ["fine_tune", folder / "step.so", folder / "checkpoint.safetensors", first, STEPS]
    text = "\n".join(" ".join(map(str, line)) for line in numbers)
    return [*map(float, subprocess.check_output([*map(str, command)], input=text.encode()).split())]


def both_losses(encoder: Any, folder: Path) -> tuple[list[float], list[float]]:
    """Two runs of the program make a third of the steps each, and PyTorch makes the rest."""
    # Dropout is off, since the library's random numbers are not eager's.
    model = Classifier(encoder).eval()
    batches = [made_up_batch(step, encoder.config.vocab_size) for step in range(STEPS)]
    sizes = {0: "batch", 1: "length"}, {0: "batch"}
    graphopt.export(model, batches[0], folder / "step.json", sizes, optimizer=adamw(model))
    graphopt.compile(folder / "step.json", folder / "step.so", flags=["--no-fallback"])

    third = STEPS // 3
    losses = train_in_cpp(folder, 0, batches[:third])
    losses += train_in_cpp(folder, third, batches[third : 2 * third])
    resumed = copy.deepcopy(model)
    optimizer = adamw(resumed)
    graphopt.restore(folder / "checkpoint.safetensors", resumed, optimizer)
    losses += [eager_step(resumed, optimizer, n, batches[n]) for n in range(2 * third, STEPS)]

    optimizer = adamw(model)
    return losses, [eager_step(model, optimizer, n, batch) for n, batch in enumerate(batches)]


def main(folder: Path) -> None:
    torch.manual_seed(0)
    losses, expected = both_losses(
        hf.AutoModel.from_pretrained(NAME, add_pooling_layer=False), folder
    )
    for step, (loss, eager) in enumerate(zip(losses, expected, strict=True)):
        print(f"step {step:2}  loss {loss:.5f}  eager {eager:.5f}")
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
