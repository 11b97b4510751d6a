"""Replaces Hugging Face's LlamaAttention by its class, and shows where that would be wrong."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

RULES = Path(__file__).with_name("attention.rules")


class LoRA(nn.Module):
    def __init__(self, base_layer: nn.Linear, rank: int = 2) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_A = nn.Linear(base_layer.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base_layer.out_features, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


def llama(has_biases: bool = False, has_lora: bool = False) -> nn.Module:
    config = hf.LlamaConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=48, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=64, use_cache=False, attention_bias=has_biases,
    )  # fmt: skip
    model = hf.LlamaForCausalLM(config)
    for layer in model.model.layers if has_lora else ():
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj)
    return model


def outcome(model: nn.Module) -> dict[str, Any]:
    """Checks a step against eager's, and returns what the report says of the rule."""
    ids = torch.randint(64, (2, 10))

    def step(run: Any) -> tuple[Tensor, ...]:
        loss = run(ids, labels=ids).loss
        return loss, *torch.autograd.grad(loss, [*model.parameters()])

    reports: list[dict[str, Any]] = []
    options: Any = {"rules": [RULES], "explain": ["attention"], "on_report": reports.append}
    found = step(torch.compile(model, backend="graphopt", fullgraph=True, options=options))
    torch.testing.assert_close(found, step(model))
    return dict(reports[0]["rules"]["attention"])


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, settings in (
        ("plain", {}),
        ("biases", {"has_biases": True}),
        ("LoRA", {"has_lora": True}),
    ):
        print(f"{name}: {outcome(llama(**settings))['hits']} of 2 replaced; it agrees with eager")
