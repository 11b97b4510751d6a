"""Runs a Llama of transformers in llama.cpp."""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from measure import Answer, Step

_FILE_TYPES = {
    "f32": "ALL_F32",
    "bf16": "MOSTLY_BF16",
    "int8": "MOSTLY_Q8_0",
    "int4": "MOSTLY_Q4_0",
}


def _write_gguf(model: Any, path: Path) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, and transformers the halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _load(model: Any, width: str, cache_length: int) -> Any:
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.gguf"), Path(folder, "narrow.gguf")
        _write_gguf(model, wide)
        narrowing = llama_cpp.llama_model_quantize_default_params()
        narrowing.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{_FILE_TYPES[width]}")
        narrowing.pure = True  # Otherwise it keeps the last projection wider.
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(narrowing)):
            raise SystemExit(f"error: llama.cpp could not make {width} weights")
        loaded = llama_cpp.llama_model_load_from_file(
            bytes(narrow), llama_cpp.llama_model_default_params()
        )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = cache_length
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    return llama_cpp.llama_init_from_model(loaded, settings)


def make_step(model: Any, width: str, tokens: Tensor, cache_length: int) -> Step:
    """Fills the cache. Each step then decodes the last token again."""
    import llama_cpp

    context = _load(model, width, cache_length)
    memory = llama_cpp.llama_get_memory(context)
    prompt, last = (
        (llama_cpp.llama_token * len(x))(*x.tolist()) for x in (tokens[:-1], tokens[-1:])
    )
    logits_type = ctypes.c_float * model.config.vocab_size

    def decode(some: Any) -> None:
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(some, len(some))):
            raise SystemExit("error: llama.cpp could not decode")

    def step() -> Answer:
        llama_cpp.llama_memory_seq_rm(memory, 0, len(prompt), -1)
        decode(last)
        logits = ctypes.cast(
            llama_cpp.llama_get_logits_ith(context, -1), ctypes.POINTER(logits_type)
        )
        return {"logits": [torch.frombuffer(logits.contents, dtype=torch.float32)]}

    decode(prompt)
    return step
