"""Graphs that are traced on fake CUDA tensors. The trial's `check` has more, for a CUDA wheel."""

import contextlib
import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import graphopt
import traces
from cli import succeed

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def fakes(*shapes, dtype=torch.bfloat16):
    return traces.faked(
        None, [torch.empty(sizes, dtype=dtype, requires_grad=True) for sizes in shapes]
    )


def block(x, dropout=0.0):
    q, k, v = (part.unflatten(2, (2, 8)).transpose(1, 2) for part in x.sin().chunk(3, 2))
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    return y.transpose(1, 2).view(*x.shape[:2], 16).tanh()


@pytest.fixture
def report_of(tmp_path):
    def compile_(function, tensors, *flags, kernel=None, rules=None, dynamic=False):
        with sdpa_kernel(KERNELS[kernel]) if kernel else contextlib.nullcontext():
            graphopt.export(function, tensors, tmp_path / "in.json", dynamic=dynamic)
        if rules:
            (tmp_path / "r.rules").write_text(rules)
            flags += ("--rules", tmp_path / "r.rules")
        if "--emit=json" not in flags:
            flags += ("--emit=source", "--target=cuda")
        succeed(
            tmp_path / "in.json",
            "-o",
            tmp_path / "out",
            "--report",
            tmp_path / "report.json",
            *flags,
        )
        return json.loads((tmp_path / "report.json").read_text())

    return compile_


@pytest.mark.parametrize("kernel", KERNELS)
def test_pytorchs_attention_stays_whole_unless_libtorch_is_refused(kernel, report_of):
    arguments = lambda x: block(x, 0.25), fakes((2, 13, 48))
    options = {"kernel": kernel, "dynamic": ({1: "length"},)}
    op = f"aten._scaled_dot_product_{kernel}_attention"
    assert report_of(*arguments, **options)["fallbacks"] == {op: 1, f"{op}_backward": 1}
    alone = report_of(*arguments, "--no-fallback", **options)
    assert alone["routines"] == {"attention": 1, "attention_gradient": 1}


def test_a_deterministic_library_does_not_rely_on_libtorchs_backward(report_of):
    report = report_of(block, fakes((2, 13, 48)), "--deterministic")
    assert (report["fallbacks"], report["routines"]) == (
        {},
        {"attention": 1, "attention_gradient": 1},
    )


def test_odd_heads_are_padded_for_flash_attention(report_of):
    report = report_of(F.scaled_dot_product_attention, fakes(*[(2, 3, 13, 20)] * 3), kernel="flash")
    assert "aten._scaled_dot_product_flash_attention" in report["fallbacks"]


@pytest.mark.parametrize("kernel", KERNELS)
def test_it_is_emitted_whole_or_for_core_aten_in_pieces(kernel, report_of, tmp_path):
    for opset, count in (("whole", 1), ("aten", 1), ("core", 0)):
        report_of(block, fakes((2, 13, 48)), "--emit=json", f"--opset={opset}", kernel=kernel)
        graphs = graphopt.to_fx(tmp_path / "out")
        for half in (graphs.forward, graphs.backward):
            assert sum("attention" in str(node.target) for node in half.graph.nodes) == count


def test_a_checkpoint_recomputes_attention_without_dropout(report_of):
    report = report_of(lambda x: checkpoint(block, x, use_reentrant=False), fakes((2, 13, 48)))
    assert report["fallbacks"]["aten._scaled_dot_product_flash_attention"] == 2


def test_grouped_heads_are_not_copied(report_of):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    report = report_of(function, fakes((2, 4, 16, 8), (2, 2, 16, 8), (2, 2, 16, 8)))
    assert len(report["fallbacks"]) == 2
    assert report["forward_kernels"] == 0


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("parameters", "pattern"),
    [
        ("q, k, v", "scaled_dot_product_attention(q, k, v, is_causal=True)"),
        ("q, k, v, m: Tensor?, s: Scalar, c: Any", "std::attention(q, k, v, m, s, c)"),
    ],
)
def test_rules_match_it(kernel, parameters, pattern, report_of):
    rules = f"rule r({parameters}):\n    match {pattern}\n    replace q * k + v\n"
    flags = ["--expect=r=1"]
    assert not report_of(block, fakes((2, 13, 48)), *flags, kernel=kernel, rules=rules)["fallbacks"]


def test_a_rule_that_needs_a_mask_misses_flash_attention(report_of):
    pattern = "scaled_dot_product_attention(q, k, v, m, is_causal=True)"
    rules = f"rule r(q, k, v, m):\n    match {pattern}\n    replace q\n"
    assert report_of(block, fakes((2, 13, 48)), "--expect=r=0", rules=rules)["fallbacks"]


def test_attention_that_a_rule_builds_is_emitted_in_ops_that_a_gpu_has(report_of, tmp_path):
    rules = "rule r(x):\n    match tanh(x)\n    replace scaled_dot_product_attention(x, x, x)\n"
    report_of(
        torch.tanh, fakes((2, 2, 8, 8)), "--emit=json", "--opset=whole", "--expect=r=1", rules=rules
    )
    assert "for_cpu" not in (tmp_path / "out").read_text()


def test_a_fusion_finds_its_gradients_beside_a_sum_of_others(report_of):
    def function(x, w, target):
        return F.cross_entropy(F.linear(x + x.sin(), w).float(), target)

    tensors = traces.faked(
        None,
        [*(torch.empty(n, 8).bfloat16().requires_grad_() for n in (300, 1027)), torch.arange(300)],
    )
    assert report_of(function, tensors)["routines"] == {"projected_loss": 1}


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("name", ["mlp", "llama", "resnet18"])
def test_a_model_leaves_only_attention_to_libtorch(name, precision):
    assert len(traces.check_model(name, precision, emit="source")) == (2 if name == "llama" else 0)
