"""A language model whose cache lives in its .pt2 file."""

import transformers as hf

from conformance.generation import compile_decoder, generate, generate_in_eager


def test_a_static_cache_generates_eagers_tokens(tmp_path):
    config = hf.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=97,
        initializer_range=0.3,  # so that each token depends on all before it
    )
    model = hf.LlamaForCausalLM(config).eval()
    decoder = compile_decoder(model, tmp_path, "--quiet", "--verify")
    for prompt in ([5, 17, 3, 60], [9]):
        expected = generate_in_eager(model, prompt, 12)
        assert len(set(expected)) > 3
        assert generate(decoder, prompt, 12) == expected
    assert decoder.weights["key_cache_1"].any()
