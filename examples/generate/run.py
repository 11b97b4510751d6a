"""Makes one library of a language model's prefill and decode, and checks a C++ program's tokens."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import graphopt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Cache:
    """What transformers' attention needs of a cache. It writes the new entries in place."""

    def __init__(self, layers: nn.ModuleList, positions: Tensor) -> None:
        self.layers, self.positions = layers, positions

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any) -> tuple[Tensor, Tensor]:
        held = self.layers[layer].get_buffer
        return (
            held("past_keys").index_copy_(2, self.positions, keys),
            held("past_values").index_copy_(2, self.positions, values),
        )


class Generator(nn.Module):
    """Its buffers become the library's state."""

    length: Tensor

    def __init__(self, lm: Any, capacity: int) -> None:
        super().__init__()
        config, self.lm, self.capacity = lm.config, lm, capacity
        self.cache = nn.ModuleList(nn.Module() for _ in range(config.num_hidden_layers))
        for layer in self.cache:
            for name in ("past_keys", "past_values"):
                sizes = 1, config.num_key_value_heads, capacity, config.head_dim
                layer.register_buffer(name, torch.zeros(sizes, dtype=lm.dtype))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = self.length + torch.arange(tokens.size(1))
        logits: Tensor = self.lm(
            tokens,
            position_ids=positions[None],
            attention_mask=(torch.arange(self.capacity) <= positions[:, None])[None, None],
            past_key_values=Cache(self.cache, positions),
            use_cache=False,
            logits_to_keep=1,
        ).logits
        self.length += tokens.size(1)
        return logits.float().view(-1)


@torch.no_grad()
def build(lm: Any, capacity: int, folder: Path) -> Path:
    generator, prompt = Generator(lm, capacity).eval(), torch.ones(1, 8, dtype=torch.long)
    graphs = {name: folder / f"{name}.json" for name in ("prefill", "decode")}
    graphopt.export(generator, prompt, graphs["prefill"], ({1: "length"},), weights=True)
    graphopt.export(generator, prompt[:, :1].clone(), graphs["decode"])
    graphopt.compile(graphs, folder / "lm.so", flags=["--no-fallback"])
    return folder / "lm.so"


def generate(library: Path, lm: Any, prompt: list[int], count: int) -> list[int]:
    command = ["generate", *map(str, (library, count, *prompt))]
    tokens = [*map(int, subprocess.check_output(command).split())]
    expected = lm.generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    assert tokens == expected[0, len(prompt) :].tolist(), "the tokens differ from eager's"
    return tokens


def main(folder: Path) -> None:
    lm = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer.encode("A compiler is a program that")
    tokens = generate(build(lm, 1024, folder), lm, prompt, 64)
    print(f"{tokenizer.decode(prompt + tokens)}\n\nThese {len(tokens)} tokens are eager's.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
