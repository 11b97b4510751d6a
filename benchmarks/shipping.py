"""Measures the libraries of examples/generate and examples/embed, from C++."""

import functools
import os
import random
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import full_width
import graphopt._cli
from measure import Figures, Settings

ROOT = Path(__file__).resolve().parents[1]
CAPACITY = 1024
ROUNDS = 5
# The last two have more shapes than a library keeps plans for.
SHAPES = {
    "alternating": [(4, 32), (5, 32)] * 20,
    "short": [(batch, length) for batch in range(1, 5) for length in range(1, 21)],
    "any": [(batch, length) for batch in (1, 2, 3, 8) for length in range(1, 128, 5)],
}


def _build(example: str, *arguments: Any) -> Path:
    library: Path = runpy.run_path(str(ROOT / "examples" / example / "run.py"))["build"](*arguments)
    return library


def _compile_program(folder: Path) -> Path:
    headers = graphopt._cli.library_folder() / "graphopt/include"
    source, program = Path(__file__).with_suffix(".cpp"), folder / "shipping"
    flags = ["-std=c++20", "-O2", f"-I{headers}", "-ldl"]
    subprocess.run([os.environ.get("CXX", "g++"), source, *flags, "-o", program], check=True)
    return program


def shape_times(case: str, _settings: Settings) -> Figures:
    """The mean over the shapes of each one's median."""
    encoder = full_width.minilm(1)[0].get_submodule("model.bert").eval()
    shapes = [*SHAPES[case]]
    if len({*shapes}) == len(shapes):
        random.Random(0).shuffle(shapes)
    with tempfile.TemporaryDirectory() as name:
        library = _build("embed", encoder, Path(name))
        command = [_compile_program(Path(name)), "shapes", library, hf.BertConfig().vocab_size]
        lines = "".join(f"{batch} {length}\n" for batch, length in shapes * (ROUNDS + 1))
        printed = subprocess.check_output([*map(str, command)], input=lines.encode())
    seconds = torch.tensor([*map(float, printed.split())]).view(ROUNDS + 1, -1, 2)
    changed, kept = seconds[1:].median(0).values.mean(0).tolist()
    return {"kept": kept, "changed": changed}


def _seconds_to_read(file: Path) -> float:
    start = time.perf_counter()
    file.read_bytes()
    return time.perf_counter() - start


@functools.cache
def _generation() -> Figures:
    config: Any = full_width.smollm2_config(30)
    model = hf.LlamaForCausalLM(config).eval()
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * CAPACITY
    with tempfile.TemporaryDirectory() as name:
        library = _build("generate", model, CAPACITY, Path(name))
        command = [
            *map(str, (_compile_program(Path(name)), "generate", library, config.vocab_size))
        ]
        runs = [
            (_seconds_to_read(library), *map(float, subprocess.check_output(command).split()))
            for _ in range(ROUNDS)
        ]
    medians = map(statistics.median, zip(*runs, strict=True))
    figures = dict(zip(("reading the file", "first answer", "resident"), medians, strict=True))
    return figures | {"weights and cache": sum(x.nbytes for x in model.parameters()) + 4 * cache}


def opening_times(_case: str, _settings: Settings) -> Figures:
    return {name: _generation()[name] for name in ("reading the file", "first answer")}


def resident_bytes(_case: str, _settings: Settings) -> Figures:
    return {name: _generation()[name] for name in ("weights and cache", "resident")}
