"""Ops that stay whole, or are put back together. A family's cases share one compilation."""

import json
import math
import re
import subprocess
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_impls import op_implementations_dict

import graphopt
from agreement import assert_agrees, leaf

aten = torch.ops.aten

COMPOSITES = ["linear", "matmul", "layer_norm", "rms_norm", "scaled_dot_product_attention"]
UPSAMPLING = {
    "nearest": ["upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"],
    "nearest-exact": [f"_upsample_nearest_exact{dims}d" for dims in (1, 2, 3)],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
}


def qualified(names):
    return [f"aten.{name}" for name in names]


def run(graph, *flags):
    return subprocess.run(["graphopt", graph, "--quiet", *flags], capture_output=True, text=True)


def ops_of(graph, *flags):
    """How often forward and backward call each op, once all passes have run."""
    emitted = run(graph, "-o", "-", "--emit", "ir", *flags)
    assert emitted.returncode == 0, emitted.stderr
    forward, _, backward = emitted.stdout.partition("\nbackward:")
    return [Counter(re.findall(r"= aten\.(\w+)", text)) for text in (forward, backward)]


@pytest.fixture
def whole(compiled):
    """Checks one library against eager for each set of arguments, and returns its ops."""

    def check(function, names, *arguments, at_capture, flags=()):
        keep = qualified(names) if at_capture else []
        flags = [*flags, *(f"--keep={name}" for name in qualified(names) if not at_capture)]
        path = compiled(function, arguments[0], *flags, dynamic=len(arguments) > 1, keep=keep)
        for args in arguments:
            assert_agrees(function, graphopt.load(path), *args)
        return ops_of(path.with_suffix(".json"), *flags)

    return check


@pytest.mark.parametrize("at_capture", [True, False])
def test_doubling_serves_several_shapes(whole, at_capture):
    channels_last = leaf(2, 3, 4, 5).detach().to(memory_format=torch.channels_last)
    for shapes in (
        [[leaf(2, 3, 4, 5)], [leaf(3, 2, 7, 2)], [leaf(2, 5, 16, 70)]],
        [[channels_last.requires_grad_()]],
    ):
        forward, backward = whole(
            lambda x: F.interpolate(x, scale_factor=2),
            ["upsample_nearest2d"],
            *shapes,
            at_capture=at_capture,
            flags=["--no-fallback"],
        )
        del forward["clone"]  # the pieces end in one that restores channels-last
        assert forward == {"upsample_nearest2d": 1}
        assert backward == {"upsample_nearest2d_backward": 1}


def resized(mode, **options):
    def resize(*tensors):
        results = []
        for x in tensors:
            dims = x.ndim - 2
            name = ["linear", "bilinear", "trilinear"][dims - 1] if mode == "linear" else mode
            results += [
                F.interpolate(x, scale_factor=[2, 3, 4][:dims], mode=name, **options),
                F.interpolate(x, size=[7, 3, 5][:dims], mode=name, **options),
            ]
        return results

    return resize


@pytest.mark.parametrize(
    ("mode", "options", "at_capture"),
    [
        ("nearest", {}, True),
        ("nearest", {}, False),
        ("nearest-exact", {}, False),
        ("linear", {"align_corners": False}, True),
        ("linear", {"align_corners": True}, True),
    ],
)
def test_upsampling_in_every_rank(whole, mode, options, at_capture):
    shapes = [[leaf(2, 3, *sizes[:dims]) for dims in (1, 2, 3)] for sizes in ([4, 5, 6], [9, 2, 3])]
    names = UPSAMPLING[mode]
    forward, backward = whole(
        resized(mode, **options), names, *shapes, at_capture=at_capture, flags=["--no-fallback"]
    )
    assert forward == dict.fromkeys(names, 2)
    assert all(backward[f"{name}_backward"] == 2 for name in names)
    assert not any("index" in name for name in backward)


@pytest.mark.parametrize("at_capture", [True, False])
def test_fractional_factors_are_not_mistaken_for_the_ratio_of_sizes(whole, at_capture):
    def resize(x):
        return [F.interpolate(x, scale_factor=factor) for factor in (1.7, (0.6, 2.5))]

    shapes = [leaf(2, 3, 9, 5)], [leaf(2, 3, 7, 11)]
    forward, _ = whole(resize, ["upsample_nearest2d"], *shapes, at_capture=at_capture)
    assert forward == {"upsample_nearest2d": 2}


def test_bicubic(whole):
    names, x = ["upsample_bicubic2d"], leaf(2, 3, 4, 5).double().detach().requires_grad_()
    ops = whole(resized("bicubic"), names, [x], at_capture=True, flags=["--no-fallback"])
    assert ops[0] == {"upsample_bicubic2d": 2}


def block(x, w, b):
    h = F.linear(F.layer_norm(x, [8], b, b), w, b)
    heads = F.rms_norm(h, [8], b).unflatten(-1, (2, 4)).transpose(1, 2)
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return attended @ heads.mT


def block_arguments(batch, length):
    shapes = (batch, length, 8), (8, 8), (8,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("at_capture", [True, False])
def test_composites_stay_whole(whole, at_capture):
    shapes = block_arguments(3, 5), block_arguments(2, 7)
    forward, backward = whole(block, COMPOSITES, *shapes, at_capture=at_capture)
    assert [forward[name] for name in COMPOSITES] == [1] * len(COMPOSITES)
    assert backward["native_layer_norm_backward"] == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_backend_keeps_composites(mode):
    reports = []
    options = {"keep": qualified(COMPOSITES), "on_report": reports.append}
    fast = torch.compile(block, backend="graphopt", options=options)
    with mode():
        args = block_arguments(3, 5)
        if mode is torch.enable_grad:
            assert_agrees(block, fast, *args)
        else:
            torch.testing.assert_close(fast(*args), block(*args))
    assert set(qualified(COMPOSITES)) <= reports[0]["fallbacks"].keys()


def test_a_kept_layer_norm_takes_half_inputs_with_f32_parameters(whole):
    def model(x, w):
        return F.layer_norm(x.bfloat16(), [8], w).float()

    forward, _ = whole(model, ["layer_norm"], [leaf(3, 8), leaf(8)], at_capture=True)
    assert forward["layer_norm"] == 1


def test_composites_that_are_not_kept_become_generated_code(tmp_path):
    def model(x, w, b, mask):
        vector, grouped = x[0, 0], x.unflatten(-1, (4, 2)).transpose(1, 2)
        attend = F.scaled_dot_product_attention
        return [
            *(block(x, w, b), F.linear(vector, w), F.linear(x, vector), F.rms_norm(x, [5, 8])),
            *(vector @ vector, vector @ x.mT, x @ vector, w @ x.mT, x[:, None] @ x.mT),
            *(attend(x, x, x[..., :3], mask), attend(x, x[:1, :4], x[:1, :4], is_causal=True)),
            attend(grouped, grouped[:, :2], grouped[:, 2:], mask, scale=0.3, enable_gqa=True),
            attend(grouped, grouped[:, :2], grouped[:, 2:, :, :1], enable_gqa=True),
        ]

    args = [x.detach() for x in (*block_arguments(3, 5), torch.rand(5, 5) > 0.4)]
    graph, library = tmp_path / "in.json", tmp_path / "out.so"
    graphopt.export(model, args, graph, keep=qualified(COMPOSITES))
    document = json.loads(graph.read_text())
    del document["keep"]
    graph.write_text(json.dumps(document))
    assert run(graph, "-o", library, "--no-fallback").stderr == ""
    assert_agrees(model, graphopt.load(library), *args)


def softmax(x, dim, summed=None):
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim if summed is None else summed, keepdim=True)


def layer_norm(x, w, b, dim=-1, correction=0):
    centered = x - x.mean(dim, keepdim=True)
    return w * centered.div((x.var(dim, correction=correction, keepdim=True) + 1e-3).sqrt()) + b


def rms_norm(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-2)


def gelu(x, root=2):
    return 0.5 * x * (1.0 + torch.erf(x / math.sqrt(root)))


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


FORMULAS = ["softmax", "layer_norm", "rms_norm", "gelu"]


def test_formulas_are_recomposed(whole):
    def model(x, w, b):
        return [
            *(softmax(x, -1), softmax(x, 1), layer_norm(x, w, b), gelu(x), gelu_tanh(x)),
            *(w * rms_norm(x), rms_norm(x, (1, 2)) * x[0]),
        ]

    shapes = [(leaf(2, rows, 6), leaf(6), leaf(6)) for rows in (4, 3)]
    forward, backward = whole(model, FORMULAS, *shapes, at_capture=False)
    gradients = ["_softmax_backward_data", "native_layer_norm_backward", "gelu_backward"]
    assert [backward[name] for name in gradients] == [2, 1, 2]
    del forward["select"]
    assert forward == {"_softmax": 2, "layer_norm": 1, "gelu": 2, "rms_norm": 2}


def test_near_misses_are_left_alone(whole):
    def model(x, w, b):
        rounded = (x - x.amax(-1, keepdim=True)).exp().bfloat16().float()
        return [
            *(softmax(x, -1, summed=1), rounded / rounded.sum(-1, keepdim=True)),
            *(layer_norm(x, w, b, dim=1), layer_norm(x, w, b, correction=1), rms_norm(x, 1)),
            *(gelu(x, root=3), gelu_tanh(x, cubic=0.04)),
        ]

    args = torch.randn(2, 6, 6), torch.randn(6), torch.randn(6)
    forward, _ = whole(model, FORMULAS, args, at_capture=False)
    assert not forward.keys() & {"_softmax", "native_layer_norm", *FORMULAS}


@pytest.mark.parametrize("stop", [torch.no_grad(), lambda f: lambda x: f(x.detach())])
def test_a_stopped_gradient_stays_stopped(whole, stop):
    def model(x):
        x = x.sin()
        variance = stop(lambda y: y.var(-1, correction=0, keepdim=True))(x)
        return (x - x.mean(-1, keepdim=True)) * (variance + 0.1).rsqrt()

    forward, backward = whole(model, ["layer_norm"], [leaf(3, 8)], at_capture=False)
    assert (forward["layer_norm"], backward["native_layer_norm_backward"]) == (1, 0)


def test_a_rounding_cast_stays_between_a_norm_and_its_weight(compiled):
    def model(x, w):
        return w * rms_norm(x).bfloat16().float()

    args = torch.randn(4, 6), torch.randn(6)
    path = compiled(model, args, "--keep=aten.rms_norm")
    assert_agrees(model, graphopt.load(path), *args)
    forward, _ = ops_of(path.with_suffix(".json"), "--keep=aten.rms_norm")
    assert (forward["rms_norm"], forward["mul"]) == (1, 1)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (resized("linear"), "aten.upsample_bilinear2d"),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x[..., :2]),
            "aten.scaled_dot_product_attention",
        ),
    ],
)
def test_pieces_that_no_rule_joins_are_an_error(tmp_path, function, name):
    graphopt.export(function, leaf(2, 3, 4, 5), tmp_path / "in.json")
    refused = run(tmp_path / "in.json", "-o", tmp_path / "out.so", "--keep", name)
    assert refused.returncode == 3
    assert f'export the model with keep=["{name}"]' in refused.stderr


def test_attention_with_dropout_says_that_it_is_not_kept(exported):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    with pytest.warns(UserWarning, match="with dropout"):
        exported(attend, leaf(2, 3, 4), keep=["aten.scaled_dot_product_attention"])


def test_capture_restores_pytorch_even_after_an_exception(exported):
    names = [*COMPOSITES, "upsample_nearest2d", "upsample_nearest2d_backward"]
    packets = [getattr(aten, name) for name in names]
    overloads = [getattr(packet, each) for packet in packets for each in packet.overloads()]

    def model(x, w, b):
        return F.interpolate(block(x, w, b), scale_factor=2)

    def failing(*args):
        model(*args)
        raise ZeroDivisionError

    def state():
        kernels = [dict(op.py_kernels) for op in overloads]
        return exported(model, block_arguments(3, 5)), kernels, dict(op_implementations_dict)

    before = state()
    exported(model, block_arguments(3, 5), keep=qualified(names[:-1]))
    with pytest.raises(ZeroDivisionError):
        exported(failing, block_arguments(3, 5), keep=qualified(names[:-1]))
    assert state() == before
