"""Small, untrained models of many transformers families, and the ways in which they train."""

from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

Batch = dict[str, Tensor]

_TEXT = {
    "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "use_cache": False,
}  # fmt: skip
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {**_GROUPED, "num_experts_per_tok": 2}
_IMAGES = {**_TEXT, "image_size": 16, "patch_size": 8, "num_labels": 5}
_SEQ2SEQ = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
}  # fmt: skip
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 1}

# By transformers' own names for them.
DECODERS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "granite", "cohere", "glm"),
        _GROUPED,
    ),
    **{
        name: {"num_key_value_heads": 2}
        for name in ("phi", "phi3", "olmo", "olmo2", "stablelm", "starcoder2")
    },
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
}
MIXTURES: dict[str, dict[str, Any]] = {
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
    "olmoe": {"num_experts_per_tok": 2, "num_experts": 4},
}
ENCODERS: dict[str, dict[str, Any]] = {
    "bert": {},
    "roberta": {},
    "electra": {"embedding_size": 32},
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"cls_token_id": 3, "sep_token_id": 4},
}
TRANSLATORS: dict[str, dict[str, Any]] = {
    "t5": {**_T5, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    "bart": _SEQ2SEQ,
}
VISION: dict[str, dict[str, Any]] = {
    "vit": {},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "dinov2": {"use_swiglu_ffn": True},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 4},
}
FAMILIES = [*DECODERS, *MIXTURES, *ENCODERS, *TRANSLATORS, *VISION]
MODES = ("fp32", "autocast", "LoRA", "checkpointing")


class LoRA(nn.Linear):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__(base.in_features, base.out_features, base.bias is not None)
        self.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, 2, bias=False)
        self.lora_B = nn.Linear(2, base.out_features, bias=False)

    def forward(self, input: Tensor) -> Any:
        return super().forward(input) + self.lora_B(self.lora_A(input)) * 2


def build(family: str, mode: str) -> tuple[nn.Module, Batch]:
    """With LoRA and with checkpointing, attention is written out, and otherwise it is PyTorch's."""
    torch.manual_seed(0)
    auto: Any
    auto, settings = next(
        (auto, group[family])
        for auto, group in (
            (hf.AutoModelForCausalLM, DECODERS | MIXTURES),
            (hf.AutoModelForMaskedLM, ENCODERS),
            (hf.AutoModelForSeq2SeqLM, TRANSLATORS),
            (hf.AutoModelForImageClassification, VISION),
        )
        if family in group
    )
    config = hf.AutoConfig.for_model(family, **(_IMAGES if family in VISION else _TEXT) | settings)
    for name, value in vars(config).copy().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    options = {"attn_implementation": "eager"} if mode in ("LoRA", "checkpointing") else {}
    if family in MIXTURES:  # A loop over the chosen experts is not one graph.
        options["experts_implementation"] = "batched_mm"
    model = auto.from_config(config, **options).train()
    for module in model.modules():  # Nor is a choice of layers to drop, even with no chance of it.
        module.training = not hasattr(module, "layerdrop")
        if type(module).__name__.endswith("Experts"):  # It overwrites what the router has saved.
            module.register_forward_pre_hook(lambda _, args: (args[0], args[1].clone(), args[2]))
    with torch.no_grad():
        for parameter in model.parameters():  # Norms start at 1 and 0, which would hide faults.
            parameter.add_(torch.randn_like(parameter) * 0.05)
    if mode == "LoRA":
        _add_adapters(model)
    if mode == "checkpointing" and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if family in VISION:
        return model, {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([1, 3])}
    return model, {name: torch.randint(5, 96, (2, 10)) for name in ("input_ids", "labels")}


def _add_adapters(model: Any) -> None:
    """To every linear layer but the head, as is usual. All else is frozen."""
    head = model.get_output_embeddings() or model.classifier
    model.requires_grad_(False)
    for parent in [*model.modules()]:
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child is not head:
                setattr(parent, name, LoRA(child))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.base_model.get_input_embeddings().requires_grad_()  # GPT-2 has no nn.Linear.
