"""The patterns under `std::`: on models, on spellings that those lack, and on near misses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import graphopt
from agreement import assert_agrees, leaf

ROOT = Path(__file__).resolve().parents[2]


def test_a_slice_of_the_families_is_hit_at_its_true_sites():
    cases = (
        "llama/autocast|gemma/LoRA|gptj/fp32|t5/checkpointing|bert/fp32|mixtral/fp32|dinov2/fp32"
    )
    command = [sys.executable, "-m", "conformance.patterns", f"^({cases})"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "100.0% of" in result.stdout, result.stdout + result.stderr[-2000:]
    assert result.returncode == 0, result.stdout


def counts_in(graph):
    printed = subprocess.check_output(["graphopt", "inspect", graph, "--json"], text=True)
    return json.loads(printed)["patterns"]


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-5)


def turned(x):
    return torch.cat([-x[..., 4:], x[..., :4]], -1)


SPELLINGS = {
    "by a division": ("rms_norm", lambda x, w: x / (x * x).mean(-1, True).add(1e-5).sqrt() * w, 1),
    "PyTorch's": ("rms_norm", lambda x, w: functional.rms_norm(x, [8], w, 1e-5), 1),
    "over another dim": ("rms_norm", lambda x, w: rms(x, 0) * w, 0),
    "inside a layer norm": ("rms_norm", lambda x, w: rms(x - x.mean(-1, True)) * w + w, 0),
    "weighted after a truncation": ("rms_norm", lambda x, w: rms(x).int() * w + x, 1),
    "written out": ("layer_norm", lambda x, w: rms(x - x.mean(-1, True)) * w + w.cos(), 1),
    "by a sigmoid": ("swiglu", lambda x, w: x * x.sigmoid() * (x + w), 1),
    "with a broadcast": ("swiglu", lambda x, w: functional.silu(x) * w, 0),
    "by halves": ("rotary", lambda x, w: x * w.cos() + turned(x) * w.sin(), 1),
    "turned back": ("rotary", lambda x, w: x * w.cos() - turned(x) * w.sin(), 0),
}
OPERANDS = {
    "rms_norm": ("x, w: Tensor?, eps: Scalar", "x, w, eps"),
    "layer_norm": ("x, w: Tensor?, b: Tensor?, eps: Scalar", "x, w, b, eps"),
    "swiglu": ("gate, up", "gate, up"),
    "rotary": ("x, cos, sin, interleaved: Any", "x, cos, sin, interleaved"),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_spelling_is_counted_and_equals_the_patterns_formula(tmp_path, case):
    name, function, hits = SPELLINGS[case]
    graph, rules, library = (tmp_path / x for x in ("in.json", "r.rules", "out.so"))
    graphopt.export(function, (leaf(6, 8), leaf(8)), graph)
    assert counts_in(graph).get(f"std::{name}", 0) == hits
    captures, call = OPERANDS[name][0], f"std::{name}({OPERANDS[name][1]})"
    rules.write_text(f"group g:\n  rule r({captures}):\n    match {call}\n    replace {call}")
    assert graphopt.compile(graph, library, rules=[rules])["rules"]["r"]["hits"] == hits
    assert_agrees(function, graphopt.load(library), leaf(6, 8), leaf(8))


def attend(q, k, v, between=lambda x: x):
    return between((q @ k.mT * 0.1).softmax(-1)) @ v


def test_attention_is_neither_quantized_nor_broadcast_over_its_heads(tmp_path):
    def three_kinds(q, k, v):
        quantized = attend(q, k, v, lambda x: x.to(torch.float8_e5m2).float())
        return attend(q.sin(), k, v), quantized, attend(q[:, :1], k, v)

    graphopt.export(
        three_kinds, tuple(torch.randn(2, 2, 4, 8) for _ in "qkv"), tmp_path / "in.json"
    )
    assert counts_in(tmp_path / "in.json") == {"std::attention": 1}


def test_the_formula_of_attention_has_wide_scores(tmp_path):
    rules = tmp_path / "r.rules"
    call = "std::attention(q, k, v, None, scale, False)"
    rules.write_text(
        f"group g:\n  rule r(q, k, v, scale: Scalar):\n    match {call}\n    replace {call}"
    )
    x, attention = torch.randn(1, 2, 4, 128).half() * 25, functional.scaled_dot_product_attention
    options = {"rules": [rules], "expect": {"r": 1}}
    compiled = torch.compile(lambda x: attention(x, x, x), backend="graphopt", options=options)
    torch.testing.assert_close(compiled(x), attention(x, x, x))


def test_q_and_k_are_told_apart_by_their_use(tmp_path):
    def rotated(k, q, cos, sin):
        k, q = (x * cos + turned(x) * sin for x in (k, q))
        return (q @ k.mT).softmax(-1) @ k

    graph, rules, library = (tmp_path / x for x in ("in.json", "r.rules", "out.so"))
    args = (torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(5, 8), torch.randn(5, 8))
    graphopt.export(rotated, args, graph)
    rules.write_text("""
rule r(q, k, cos, sin):
    match   std::rotary_qk(q, k, cos, sin, False)
    replace q * 0, k
""")
    graphopt.compile(graph, library, rules=[rules], expect={"r": 1})
    uniform = args[0].mean(-2, keepdim=True).expand_as(args[0])
    torch.testing.assert_close(graphopt.load(library)(*args), uniform)
