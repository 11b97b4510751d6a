"""Runs the examples, each of which compares itself with eager."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn

import graphopt
from workloads import Loss

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@functools.cache
def example(file):
    spec = importlib.util.spec_from_file_location(file, EXAMPLES / file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_cli(graph, output, *flags):
    report = graph.with_name("report.json")
    subprocess.run(["graphopt", graph, "-o", output, "-q", "--report", report, *flags], check=True)
    return json.loads(report.read_text())


def test_a_packed_attention_output_is_guarded_and_needs_its_inverse(capsys):
    example("pack_attention/run.py").main()
    printed = capsys.readouterr().out
    assert printed.count("agree with eager") == 3
    assert "patches.pack needs s to be a multiple of 2" in printed
    assert "status 2" in printed
    assert "to f32[b, s//2, 2, 64]" in printed
    assert "needs f32[b, s, 4, 16]" in printed


def test_a_replaced_attention_agrees_with_eager(capsys):
    example("replace_attention/run.py").main()
    calls = "{'fused.attention': 2, 'fused.attention_backward': 2}"
    assert capsys.readouterr().out.count(calls) == 3


@pytest.mark.parametrize("rules", ["by_class.rules", "by_pattern.rules"])
@pytest.mark.parametrize("dynamic", [False, ({0: "b", 1: "s"},)])
def test_a_replaced_attention_leaves_no_softmax(tmp_path, rules, dynamic):
    block = example("replace_attention/run.py").Block()
    graph, output = tmp_path / "in.json", tmp_path / "out.json"
    kept = ["aten._softmax", "aten._softmax_backward_data"]
    graphopt.export(nn.Sequential(block, block), (torch.randn(2, 5, 48),), graph, dynamic, kept)
    report = run_cli(graph, output, "--emit=json", f"--rules={EXAMPLES}/replace_attention/{rules}")
    assert report["rules"]["attention"]["replaced_backwards"] == 2
    result = json.loads(output.read_text())
    nodes = result["forward"]["nodes"] + result["backward"]["nodes"]
    assert not [node for node in nodes if "softmax" in node["op"]]


def test_int8_activations_take_a_third_of_the_bytes():
    reduction, error = example("int8_activations/run.py").measure()
    assert reduction >= 3
    assert 0 < error < 0.05


def test_a_plugin_merges_sibling_products_in_both_graphs():
    before, after = example("merge_products/run.py").count_products()
    # Each of four layers has five siblings in two groups, and each is three products.
    assert before - after == 4 * (5 - 2) * 3


def test_a_python_pass_merges_q_k_and_v():
    before, after = example("python_pass/run.py").count_products()
    assert before - after == 2 * 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({}, None), ({"has_biases": True}, "_proj.bias'"), ({"has_lora": True}, "'v_proj.weight'")],
)
def test_llamas_attention_is_replaced_only_where_the_rule_takes_all_of_it(settings, reason):
    run = example("hf_attention/run.py")
    outcome = run.outcome(run.llama(**settings))
    assert outcome["hits"] == outcome["derived_backwards"] == (0 if reason else 2)
    assert reason is None or reason in outcome["misses"][0]


def test_sequence_parallelism_trains_as_eager_does_on_half_the_tokens():
    command = [sys.executable, EXAMPLES / "sequence_parallel/run.py"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "{'forward': {6}, 'backward': {6}} of 12 tokens" in run.stdout, run.stderr


def language_model(name, eps):
    if name == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
        config = hf.T5Config(vocab_size=64, dropout_rate=0.0, layer_norm_epsilon=eps, **sizes)
        config.decoder_start_token_id, config.use_cache = 0, False
        return hf.T5ForConditionalGeneration(config)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
    if name == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(rms_norm_eps=eps, **sizes))
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(rms_norm_eps=eps, **sizes))


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize(("name", "eps"), [("llama", 1e-5), ("qwen2", 3e-4), ("t5", 1e-6)])
def test_one_rms_norm_rule_hits_every_site(tmp_path, name, eps, precision):
    demo = example("rms_norm/demo.py")
    model = Loss(language_model(name, eps))
    if precision == "bfloat16":
        model.bfloat16()
    args = (torch.randint(64, (2, 6)), torch.randint(64, (2, 6)))
    graph, library = tmp_path / "in.json", tmp_path / "out.so"
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        graphopt.export(model, args, graph)
        loss = model(*args)
    expected = demo.step(model, lambda: loss)

    report = run_cli(graph, library, "--rules", demo.RULES)
    norms = sum(type(module).__name__.endswith("Norm") for module in model.modules())
    assert report["rules"]["rms_norm"]["hits"] == report["custom_ops"]["demo.rms_norm"] == norms
    found = demo.step(model, lambda: graphopt.load(library, model)(*args))
    found, expected = (torch.cat([x.flatten().float() for x in xs]) for xs in (found, expected))
    assert (found - expected).norm() / expected.norm() < (1e-5 if precision == "float32" else 2e-2)


@pytest.mark.parametrize(
    ("rules", "name", "function", "op"),
    [
        (
            "rms_norm/rms_norm.rules",
            "rms_norm",
            lambda x, w: w[0, 0] * (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)),
            "aten.mean.dim",
        ),
        (
            "replace_attention/by_pattern.rules",
            "attention",
            lambda x, w: (x @ w * 0.5).softmax(1) @ w,
            "aten._softmax",
        ),
    ],
)
def test_another_axis_is_left_alone_and_explained(tmp_path, rules, name, function, op):
    graph = tmp_path / "in.json"
    graphopt.export(function, [torch.randn(2, 4, 4, requires_grad=True) for _ in "xw"], graph)
    flags = ["--emit=ir", "--rules", EXAMPLES / rules, "--explain", name]
    outcome = run_cli(graph, tmp_path / "out.txt", *flags)["rules"][name]
    assert outcome["hits"] == 0
    assert f"({op}, test_examples.py:" in outcome["misses"][0]
    assert "but the pattern has -1" in outcome["misses"][0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_cpp_importer_walks_a_traced_model(tmp_path):
    example("import_in_cpp/trace.py").save(tmp_path / "model.pt")
    command = ["import_in_cpp", tmp_path / "model.pt", "0=Nx3x32x32"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines[1] == "r1: tensor<8x3x3x3xf32> = weight 864 bytes"
    assert [line.split()[1:4] for line in lines[3:-1]] == [
        ["tensor<(N)x8x30x30xf32>", "=", "aten.convolution"],
        ["tensor<(N)x8x30x30xf32>", "=", "aten.relu"],
        ["tensor<(N)x8x900xf32>", "=", "aten.view"],
    ]
    assert lines[-1] == "return r5"


def test_int8_weights_take_a_quarter_of_the_bytes():
    share, error = example("int8_weights/run.py").measure()
    assert share < 0.3
    assert 0 < error < 0.02


def test_a_llama_with_c_kernels_is_small_and_needs_no_libtorch(tmp_path):
    graph, library = tmp_path / "llama.json", tmp_path / "llama.so"
    subprocess.run([sys.executable, EXAMPLES / "native_kernels/export.py", graph], check=True)
    report = run_cli(graph, library, f"--rules={EXAMPLES}/native_kernels/llama.rules")
    assert report["native_kernels"]["rms_norm_backward"] == 5
    assert library.stat().st_size < 5e6
    assert "torch" not in subprocess.check_output(["ldd", library], text=True)


def tiny_encoder():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    return hf.BertModel(config, add_pooling_layer=False).eval()


def test_a_cpp_program_generates_eagers_tokens(tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    sizes = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48}
    config = hf.LlamaConfig(initializer_range=0.5, tie_word_embeddings=True, **sizes, **heads)
    lm, module = hf.LlamaForCausalLM(config).eval(), example("generate/run.py")
    library = module.build(lm, 32, tmp_path)
    for prompt in ([5], [5, 17, 3], [*range(3, 20)]):
        assert len(set(module.generate(library, lm, prompt, 12))) > 1
    assert len((EXAMPLES / "generate/generate.cpp").read_text().splitlines()) < 60


def test_a_cpp_program_embeds_any_batch_on_several_threads(tmp_path):
    encoder, module = tiny_encoder(), example("embed/run.py")
    assert module.largest_error(module.build(encoder, tmp_path), encoder, threads=4) < 1e-5


def test_a_cpp_program_fine_tunes_stops_and_resumes(tmp_path):
    losses, expected = example("fine_tune/run.py").both_losses(tiny_encoder(), tmp_path)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
