"""Times one token of SmolLM2-135M, beside llama.cpp and the machine's memory bandwidth."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import full_width
import llama_cpp_peer
import measure
import roofline
import serving
from measure import Figures, Settings, Step

CASES = ("f32-weights", "bf16-weights", "int8-weights", "int4-weights")
CACHE_LENGTH = 1024
FILLED = 128
GROUP = 32  # int4 weights that share a scale, as in llama.cpp's Q4_0
# How far the logits may lie from those of the same weights in eager, and of f32 weights.
_OWN_TOLERANCES = {"f32": 1e-3, "bf16": 5e-2, "int8": 1e-3, "int4": 1e-3}
_PEER_TOLERANCES = {"f32": 1e-2, "bf16": 5e-2, "int8": 1e-1, "int4": 8e-1}


class Int8Linear(nn.Module):
    codes: Tensor
    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", weight.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("codes", (weight / self.scale).round().to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.codes.to(x.dtype) * self.scale)


class Int4Linear(nn.Module):
    """Two weights to a byte."""

    codes: Tensor
    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.unflatten(1, (-1, GROUP))
        self.register_buffer("scale", (groups.abs().amax(2, keepdim=True) / 7).half())
        low, high = ((groups / self.scale).round() + 8).to(torch.uint8).chunk(2, 2)
        self.register_buffer("codes", low | (high << 4))

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.cat([self.codes & 15, self.codes >> 4], 2)
        return nn.functional.linear(x, ((codes.to(x.dtype) - 8) * self.scale).flatten(1))


def _narrowed(model: Any, width: str) -> Any:
    model = copy.deepcopy(model)
    if width in ("f32", "bf16"):
        return model.to(torch.bfloat16 if width == "bf16" else torch.float32)
    for name, module in [*model.named_modules()]:
        if isinstance(module, nn.Linear):
            layer = Int8Linear if width == "int8" else Int4Linear
            model.set_submodule(name, layer(module.weight.detach()))
    return model


def _bytes_read(model: Any) -> int:
    """The weights of all products, and the filled part of the cache."""
    config = model.config
    weights = [*model.model.layers.state_dict().values(), *model.lm_head.state_dict().values()]
    entries = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * FILLED
    return int(sum(x.nbytes for x in weights) + entries * model.dtype.itemsize)


def build() -> tuple[Any, Tensor]:
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(full_width.smollm2_config(30, use_cache=True)).eval()
    return model, torch.randint(model.config.vocab_size, (FILLED + 1,))


def program_of(model: Any) -> torch.export.ExportedProgram:
    model.generation_config.update(use_cache=True, cache_implementation="static")
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CACHE_LENGTH)
    one = {"input_ids": torch.ones(1, 1, dtype=torch.long), "cache_position": torch.arange(1)}
    return torch.export.export(step, (), one)


def step_of(decoder: Any, tokens: Tensor) -> Step:
    """Fills the cache. Each step then decodes the last token again."""
    for position, token in enumerate(tokens):
        last = {"input_ids": token.view(1, 1), "cache_position": torch.tensor([position])}
        decoder(**last)
    return lambda: {"logits": [decoder(**last).view(-1)]}


def _own_step(model: Any, tokens: Tensor) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        return step_of(serving.library_of(program_of(model), Path(folder)), tokens)


@torch.no_grad()
def own_step(case: str) -> Step:
    width = case.removesuffix("-weights")
    model, tokens = build()
    return _own_step(_narrowed(model, width), tokens)


@torch.no_grad()
def times(case: str, settings: Settings) -> Figures:
    """The figure for memory is how long it takes only to read the weights and the cache."""
    width = case.removesuffix("-weights")
    model, tokens = build()
    narrow = _narrowed(model, width)
    expected, exact = (
        {"logits": [each(tokens[None], use_cache=False, logits_to_keep=1).logits.view(-1)]}
        for each in (narrow, model)
    )
    steps = {
        "llama.cpp": llama_cpp_peer.make_step(model, width, tokens, CACHE_LENGTH),
        "graphopt": _own_step(narrow, tokens),
    }
    measure.check("graphopt", steps["graphopt"](), expected, {"logits": _OWN_TOLERANCES[width]})
    measure.check("llama.cpp", steps["llama.cpp"](), exact, {"logits": _PEER_TOLERANCES[width]})
    if not (figures := measure.median_seconds(steps, settings.seconds, have_own_threads=True)):
        return {}
    return figures | {"memory": _bytes_read(narrow) / roofline.measure_peaks().read_bandwidth}
