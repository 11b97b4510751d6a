"""Generates text from a .pt2 file with a static cache, and holds the tokens against eager's.

It downloads the model from Hugging Face: python -m conformance.generation [NAME]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import graphopt

_CACHE_LENGTH = 64
_NEW_TOKENS = 32
_PROMPTS = ("The capital of France is", "A compiler reads a program, and")


def compile_decoder(model: Any, folder: Path, *flags: str) -> Callable[..., Tensor]:
    """Exports a step of any number of tokens, and compiles it with the command line."""
    model.generation_config.update(use_cache=True, cache_implementation="static")
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=_CACHE_LENGTH)
    tokens = Dim("tokens", max=_CACHE_LENGTH - 1)
    program = torch.export.export(
        step,
        (),
        {"input_ids": torch.ones(1, 3, dtype=torch.long), "cache_position": torch.arange(3)},
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
    )
    saved, library = folder / "model.pt2", folder / "model.so"
    torch.export.save(program, saved)
    subprocess.run(["graphopt", saved, "-o", library, *flags], check=True)
    return graphopt.load(library)


def generate(decoder: Callable[..., Tensor], prompt: list[int], count: int) -> list[int]:
    """Greedily: the whole prompt in one call, and then a token in each."""
    tokens, cached = list(prompt), 0
    for _ in range(count):
        logits = decoder(
            input_ids=torch.tensor([tokens[cached:]]),
            cache_position=torch.arange(cached, len(tokens)),
        )
        cached = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def generate_in_eager(model: Any, prompt: list[int], count: int) -> list[int]:
    """Without any cache, so that it shares none of the machinery that is being checked."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    name = parser.parse_args().name
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        decoder = compile_decoder(model, Path(folder))
    agrees = True
    for text in _PROMPTS:
        prompt = tokenizer.encode(text)
        expected = generate_in_eager(model, prompt, _NEW_TOKENS)
        found = generate(decoder, prompt, _NEW_TOKENS)
        agrees = agrees and found == expected
        print(f"{text!r}: {'the same' if found == expected else 'other'} {_NEW_TOKENS} tokens")
        print(f"  eager:    {tokenizer.decode(expected)!r}")
        print(f"  graphopt: {tokenizer.decode(found)!r}")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
