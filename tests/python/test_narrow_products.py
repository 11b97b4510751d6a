"""Products read narrow weights at their own width, and cast wide ones as they pack them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt

OUT, IN, GROUP = 83, 96, 32


def compiled(function, dynamic=False, **options):
    """Returns it, and a list that gets its reports."""
    reports = []
    options = {"fallback": False, "on_report": reports.append, **options}
    return torch.compile(function, backend="graphopt", dynamic=dynamic, options=options), reports


def codes(low, high, *sizes, dtype=torch.int8):
    return torch.randint(low, high + 1, sizes).to(dtype)


def scales(*sizes):
    return torch.rand(sizes) / 64 + 1 / 64


def grouped(x):
    return x.unflatten(1, (-1, GROUP))


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


GROUPS = (OUT, IN // GROUP, 1)
# Each has its buffers, and the [OUT, IN] weight that they stand for.
SPELLINGS = {
    "bf16": (lambda: [torch.randn(OUT, IN).bfloat16()], lambda t, w: w.to(t)),
    "f16": (lambda: [torch.randn(OUT, IN).half()], lambda t, w: w.to(t)),
    "unscaled": (lambda: [codes(-128, 127, OUT, IN)], lambda t, w: w.to(t)),
    "by row": (lambda: [codes(-128, 127, OUT, IN), scales(OUT, 1)], lambda t, w, s: w.to(t) * s),
    "divided": (lambda: [codes(-128, 127, OUT, IN), scales()], lambda t, w, s: w.to(t) / s),
    "by column": (
        lambda: [codes(-128, 127, IN, OUT), scales(OUT)],
        lambda t, w, s: (s * w.to(t)).T,
    ),
    "unsigned": (
        lambda: [codes(0, 255, OUT, IN, dtype=torch.uint8), scales(OUT, 1)],
        lambda t, w, s: w.to(t) * s,
    ),
    "zero points": (
        lambda: [
            codes(0, 255, OUT, IN, dtype=torch.uint8),
            codes(99, 127, *GROUPS),
            scales(*GROUPS),
        ],
        lambda t, w, z, s: ((grouped(w).int() - z).to(t) * s).flatten(1),
    ),
    "int4 in bytes": (
        lambda: [codes(-8, 7, OUT, IN), scales(OUT, IN // GROUP)],
        lambda t, w, s: w.to(t) * s.repeat_interleave(GROUP, 1),
    ),
    "packed int4": (
        lambda: [codes(0, 255, OUT, IN // 2, dtype=torch.uint8), scales(*GROUPS).half()],
        lambda t, w, s: ((grouped(nibbles(w)).to(t) - 8) * s).flatten(1),
    ),
    "int4 off centre": (
        lambda: [codes(0, 15, OUT, IN), scales(*GROUPS)],
        lambda t, w, s: ((grouped(w).to(t) - 2.5) * s).flatten(1),
    ),
    "int4 with minima": (
        lambda: [codes(0, 15, OUT, IN), scales(*GROUPS), torch.randn(GROUPS)],
        lambda t, w, s, least: (grouped(w).to(t) * s + least).flatten(1),
    ),
    "int4 in words": (
        lambda: [codes(-(2**31), 2**31 - 1, IN // 8, OUT, dtype=torch.int32), scales(OUT)],
        lambda t, w, s: (
            (
                ((w[:, None] >> torch.arange(0, 32, 4, dtype=w.dtype)[:, None]) & 15)
                .flatten(0, 1)
                .to(t)
                * s
            ).T
        ),
    ),
}


class Quantized(nn.Module):
    def __init__(self, make_buffers, weight_of):
        super().__init__()
        for number, buffer in enumerate(make_buffers()):
            self.register_buffer(f"part{number}", buffer)
        self.weight_of, self.bias = weight_of, nn.Parameter(torch.randn(OUT))

    def forward(self, x):
        weight = self.weight_of(x.dtype, *self.buffers()).to(x.dtype)
        return F.linear(x, weight, self.bias.to(x.dtype)).relu()


def assert_near(found, expected, share=1e-5):
    assert found.dtype == expected.dtype
    assert (found.double() - expected).abs().max() <= share * expected.abs().max()


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True], ids=["loose", "frozen"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_weights_are_read_at_their_own_width(spelling, freeze, monkeypatch):
    model = Quantized(*SPELLINGS[spelling])
    fast, reports = compiled(model, dynamic=True, freeze=freeze)
    for rows, isa in ((2, "avx512"), (3, "avx2"), (7, "baseline"), (1, "avx512"), (200, "avx512")):
        monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)  # which each new size reads
        x = torch.randn(rows, IN)
        assert_near(fast(x), model(x))
    assert [report["routines"] for report in reports] == [{"quantized_matmul": 1}] * 2


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True], ids=["loose", "frozen"])
@pytest.mark.parametrize(("low", "high", "zero"), [(0, 3, 2), (0, 63, 32), (249, 251, 250)])
def test_a_zero_that_nearly_cancels_the_codes_costs_no_digits(low, high, zero, freeze):
    model = Quantized(
        lambda: [codes(low, high, OUT, 4096, dtype=torch.uint8), torch.full((OUT, 1), zero)],
        lambda t, w, z: (w.to(t) - z) * 0.1,
    )
    x = torch.rand(1, 4096) + 10
    assert_near(compiled(model, freeze=freeze)[0](x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True], ids=["loose", "frozen"])
@pytest.mark.parametrize("spelling", ["unsigned", "int4 off centre", "int4 with minima"])
def test_an_infinite_activation_gives_what_eager_gives(spelling, freeze):
    model, x = Quantized(*SPELLINGS[spelling]), torch.randn(1, IN)
    x[0, 3] = torch.inf
    torch.testing.assert_close(compiled(model, freeze=freeze)[0](x), model(x), equal_nan=True)


@torch.no_grad()
def test_frozen_codes_may_outgrow_four_bits():
    model, x = Quantized(*SPELLINGS["int4 in bytes"]), torch.randn(1, IN)
    fast, _ = compiled(model, freeze=True)
    assert_near(fast(x), model(x))
    model.part0[-1, -1] = 100
    model.part1.mul_(3)
    assert_near(fast(x), model(x))


@torch.no_grad()
def test_equal_codes_may_have_other_scales():
    def two(x, w, first, second):
        return F.linear(x, w.float() * first), F.linear(x, w.float() * second)

    held = [nn.Parameter(x, False) for x in (codes(-9, 9, OUT, IN), scales(OUT, 1), scales(OUT, 1))]
    x = torch.randn(1, IN)
    for found, expected in zip(compiled(two, freeze=True)[0](x, *held), two(x, *held), strict=True):
        assert_near(found, expected)


@torch.no_grad()
@pytest.mark.parametrize(
    "weight_of",
    [
        lambda t, w, s: w.to(t) * s[0, :, None].expand(3, GROUP).flatten() * torch.arange(IN),
        lambda t, w, s: (w.to(t).unflatten(1, (-1, 3)) * s[:, None]).flatten(1),
        lambda t, w, s: (w.to(t) * s[:, :1] * 9).int().to(t),
        lambda t, w, s: s[:, :1] / (w.to(t) + 0.5),
    ],
    ids=["a scale for each input", "interleaved groups", "truncated", "reciprocal"],
)
def test_other_formulas_are_computed_as_written(weight_of):
    model = Quantized(lambda: [codes(-128, 127, OUT, IN), scales(OUT, 3)], weight_of)
    fast, reports = compiled(model)
    x = torch.randn(2, IN)
    assert_near(fast(x), model(x))
    assert reports[0]["routines"] == {"matmul": 1}


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_activations_meet_int8_weights(dtype):
    model, x = Quantized(*SPELLINGS["by row"]), torch.randn(3, IN).to(dtype)
    fast, reports = compiled(model, freeze=True)
    assert_near(fast(x), model(x), 2 * torch.finfo(dtype).eps)
    assert reports[0]["routines"] == {"quantized_matmul": 1}


@pytest.mark.parametrize("isa", ["avx512", "avx512_vnni", "avx512_core", "avx2", "baseline"])
@pytest.mark.parametrize("left", [torch.int8, torch.uint8])
def test_int8_products_are_exact(left, isa, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
    sizes = [(1, 5, 1), (7, 66, 83), (130, 2101, 70), (40, 384, 600), (3, 0, 4), (9, 1, 20)]
    pairs = [(codes(-128, 127, m, k).view(left), codes(-128, 127, k, n)) for m, k, n in sizes]
    pairs += [(a.T.contiguous().T, b.T.contiguous().T) for a, b in pairs]
    pairs.append((torch.full((8, 64), -1).to(left), codes(-128, -128, 64, 16)))
    fast, _ = compiled(lambda pairs: [torch._int_mm(a, b) for a, b in pairs])
    for found, (a, b) in zip(fast(pairs), pairs, strict=True):
        assert torch.equal(found, (a.long() @ b.long()).int())


TORCHAO = {
    "Int8WeightOnlyConfig": ({}, "quantized_matmul"),
    "IntxWeightOnlyConfig": ({"weight_dtype": torch.int4}, "quantized_matmul"),
    "Int8DynamicActivationInt8WeightConfig": ({}, "matmul"),
}


@torch.no_grad()
@pytest.mark.parametrize("name", TORCHAO)
def test_torchaos_models_need_no_libtorch(name):
    from torchao import quantization

    settings, routine = TORCHAO[name]
    if "weight_dtype" in settings:
        settings = settings | {"granularity": quantization.PerGroup(GROUP)}
    model, x = nn.Sequential(nn.Linear(IN, 64)), torch.randn(2, 3, IN)
    quantization.quantize_(model, getattr(quantization, name)(**settings))
    fast, reports = compiled(model, freeze=True)
    assert_near(fast(x), model(x))
    assert reports[0]["routines"] == {routine: 1}


@torch.no_grad()
def test_atens_own_int8_weights():
    args = torch.randn(3, IN), codes(-128, 127, 64, IN), scales(64)
    assert_near(compiled(torch._weight_int8pack_mm)[0](*args), torch._weight_int8pack_mm(*args))


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_autocast_rounds_a_weight_without_storing_it(isa, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MAX_ISA", isa)
    model, x = nn.Linear(IN, 600, bias=False), torch.ones(40, IN, requires_grad=True)
    # These cancel only once they are rounded.
    model.weight.data = torch.tensor([1 + 2**-10, -1]).repeat(600, IN // 2)
    with torch.autocast("cpu", torch.bfloat16):
        graphopt.export(model, (x,), tmp_path / "in.json")
    graphopt.compile(
        tmp_path / "in.json", tmp_path / "out.ir", flags=["--emit=ir", "--opset=lowered"]
    )
    assert f"bf16[600, {IN}]" not in (tmp_path / "out.ir").read_text()
    graphopt.compile(tmp_path / "in.json", tmp_path / "out.so")
    own = copy.deepcopy(model)
    result = graphopt.load(tmp_path / "out.so", own)(x)
    assert torch.equal(result, torch.zeros(40, 600, dtype=torch.bfloat16))
    result.sum().backward()
    assert torch.equal(own.weight.grad, torch.full((600, IN), 40.0))
    assert torch.equal(x.grad, torch.tensor([600.0, -600]).repeat(40, IN // 2))
