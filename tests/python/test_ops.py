"""Each op's kernels against eager. A family's cases share one graph, and so one compilation."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import graphopt

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
ARCHES = ["native", "x86-64-v3", "x86-64"] if HAS_AVX2 else ["native"]
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.5, 1e-40, 3e38, math.inf, -math.inf, math.nan]
# For sums of thousands of terms near 1, which eager adds in another order.
LONG_SUMS = {
    torch.float32: {"rtol": 2e-5, "atol": 2e-4},
    torch.float64: {"rtol": 1e-13, "atol": 1e-12},
}


def strides(results):
    return [y.squeeze().stride() for y in pytree.tree_leaves(results)]


@pytest.fixture
def check(compiled, tmp_path):
    """Compares a function that returns named results, and their gradients, with eager."""

    def observe(function, args):
        args = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
        results = function(*args)
        generator = torch.Generator().manual_seed(0)
        outputs = [y for y in pytree.tree_leaves(results) if y.requires_grad]
        tangents = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
        if outputs:
            torch.autograd.backward(outputs, tangents)
        return {"results": results, "gradients": [x.grad for x in args]}

    def run(function, *args, also=(), arch="native", **tolerances):
        report = tmp_path / "report.json"
        flags = ["--no-fallback", "--report", report, "--arch", arch]
        library = graphopt.load(compiled(function, args, *flags, dynamic=bool(also)))
        for arguments in (args, *also):
            expected, found = observe(function, arguments), observe(library, arguments)
            torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
            assert strides(found["results"]) == strides(expected["results"])
        return json.loads(report.read_text())

    return run


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(*sizes).to(dtype).requires_grad_()


def named(*functions):
    return lambda *args: {f.__name__: f(*args) for f in functions}


UNARY = [
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.log2, torch.tanh, torch.erf),
    *(torch.sin, torch.cos, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.sigmoid, torch.atan),
    *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.abs, torch.neg, torch.sign),
    *(torch.isnan, torch.isinf, torch.relu, torch.nan_to_num, torch.frac),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.remainder),
    *(torch.fmod, torch.floor_divide, torch.eq, torch.ne, torch.lt, torch.ge, torch.logical_xor),
]


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_at_the_edges(check, dtype):
    edges = torch.tensor(EDGES).to(dtype)
    check(named(*UNARY), torch.cat([edges, torch.randn(24).to(dtype) * 4]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_at_the_edges(check, dtype):
    edges = torch.tensor([x for x in EDGES if abs(x) not in (1e-40, 3e38)], dtype=dtype)
    check(named(*BINARY, torch.copysign, torch.pow), edges[:, None], edges)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_are_within_three_ulp(compiled, arch, dtype):
    functions = named(*UNARY[:4], torch.tanh, torch.erf, torch.sin, torch.cos)
    every_magnitude = torch.randint(256, (200_003 * dtype.itemsize,)).byte().view(dtype)
    typical = torch.randn(200_000, dtype=dtype) * 3
    x = torch.cat([every_magnitude, typical, torch.linspace(-750, 712, 300_000, dtype=dtype)])
    found = graphopt.load(compiled(functions, (x,), "--arch", arch))(x)
    for name, exact in functions(x.double()).items():
        torch.testing.assert_close(found[name].isfinite(), exact.to(dtype).isfinite(), msg=name)
        size = exact.to(dtype).abs()
        ulp = (size.nextafter(torch.tensor(math.inf)) - size).double()
        errors = ((found[name] - exact) / ulp).abs()[size.isfinite()]
        # In float64 the reference is itself rounded.
        assert errors.max() <= (3 if dtype == torch.float32 else 4), name


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_round_as_eager(check, dtype):
    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.min + 1, limits.max, 0, 1, 7, 100, -7, -1]).to(dtype)[:, None]
    b = torch.tensor([1, 2, 3, 7, 100, limits.max, -1, -3] * 3).to(dtype)
    bitwise = (torch.bitwise_and, torch.bitwise_left_shift, torch.bitwise_right_shift)
    check(
        lambda a, b: {
            **named(*BINARY, *bitwise)(a, b),
            "trunc": torch.div(a, b, rounding_mode="trunc"),
            "power": a**3 + (~a).abs(),
            "sums": ((a * b).sum(0), (a * b).cumsum(1), (a + b).amax(1), (a + b).argmin(0)),
            "product": (a * b).T @ (a - b),
        },
        a,
        b,
    )


@pytest.mark.parametrize("arch", ARCHES)
def test_promotion_and_casts(check, arch):
    def mix(x, n, flag, half):
        return {
            "promoted": (n * 0.5, x + n, flag + flag, flag * n, half * x, half * x.sum(), n / 2),
            "casts": [x.mul(40).to(dtype) for dtype in (*FLOATS, *INTEGERS[:4], torch.bool)],
            "a cast rounds": x.to(torch.bfloat16).float() - x,
            "logic": (~flag, flag.any(), flag.all(0), flag.sum(), torch.where(flag, n, x)),
        }

    x = torch.randn(3, 21).clamp(-3, 3)
    check(mix, x, torch.randint(-9, 9, (21,)), x > 0, x.bfloat16(), arch=arch)


ACTIVATIONS = [
    *(F.relu, F.relu6, F.gelu, F.silu, F.mish, F.softplus, F.elu, F.selu, F.leaky_relu),
    *(F.hardswish, F.hardsigmoid, torch.tanh, torch.sigmoid, F.celu, F.logsigmoid),
]


def test_activations(check):
    everything = named(*ACTIVATIONS)
    check(
        lambda x: (
            everything(x * 3),
            F.gelu(x, approximate="tanh"),
            F.glu(x[:, 1:]),
            F.prelu(x, x[0]),
        ),
        leaf(5, 37),
        rtol=1e-5,
        atol=2e-5,
    )


def views(x):
    y = x * 2
    return {
        "reshape": x.transpose(0, 1).reshape(-1, x.shape[0]) + 1,
        "slices": (x[1:, ::2, -3:] + 1, x[0, :, 1] + 1, y[:, 1]),
        "pieces": [part.exp() for part in y.split([1, x.shape[2] - 1], 2)],
        "expand": x[:, :1].expand(-1, 3, -1) * 3,
        "windows": (x.diagonal(1, 1, 2) + 1, x.detach().unfold(2, 2, 1).sum(-1)),
        "cat": (torch.cat([x, y.flip(2)], 2), torch.cat([x[:1], y] * 3), torch.stack([x, y], 1)),
        "pad": (F.pad(x, (1, 2, 0, -1), value=2.0), x.roll(3, 2), x.repeat(1, 2, 2), x.tril(1)),
        "edges": [F.pad(x, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate")],
    }


def test_views_and_movement(check):
    check(views, leaf(4, 6, 19), rtol=1e-5, atol=1e-4)


def test_views_of_symbolic_sizes(check):
    others = [(leaf(8, 7, 33),), (leaf(6, 4, 16),)]
    check(lambda x: {**views(x), "windows": ()}, leaf(4, 6, 19), also=others, rtol=1e-5, atol=1e-4)


def reductions(x):
    return {
        "sums": [x.sum(dims) for dims in (0, 1, 2, (0, 1), (0, 2), (1, 2), None)],
        "extremes": (x.amax(0), x.amin((0, 2)), tuple(x.max(1)), x.argmax(), x.argmin(2)),
        "moments": (x.mean(1), x.var(2), x.std((0, 1)), x.norm(dim=1), x.logsumexp(0)),
        "softmax": (x.softmax(0), x.softmax(2), x.transpose(1, 2).log_softmax(2)),
        "scans": (x.cumsum(1), x.cumsum(2)),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_reductions_around_the_vector_width_and_the_threading_threshold(check, dtype):
    sizes = [(2, 2, 2), (3, 16, 15), (33, 5, 17), (300, 7, 64), (2, 3, 9001)]
    others = [(leaf(*each, dtype=dtype),) for each in sizes]
    check(reductions, leaf(5, 9, 31, dtype=dtype), also=others, **LONG_SUMS[dtype])
    check(reductions, leaf(70, 40, 50, dtype=dtype), **LONG_SUMS[dtype])


def test_reductions_see_nan_ties_and_masked_rows(check):
    x = torch.randint(0, 3, (6, 40)).float()
    x[1, 7], x[2], x[3, 39] = math.nan, -math.inf, math.inf
    check(
        lambda x: (
            [(x.amax(d), tuple(x.min(d)), x.T.argmax(d), x.logsumexp(d)) for d in (0, 1)],
            x.softmax(1),
            torch.ops.aten._safe_softmax(x, 1),
        ),
        x,
    )


def test_long_sums_and_large_means_stay_accurate(compiled):
    def moments(flat, table):
        return flat.sum(), table.sum(0), table.sum(), table.var(0), flat.var()

    args = (torch.rand(5_000_001) + 1000, torch.rand(400_000, 3) + 1000)
    found = graphopt.load(compiled(moments, args))(*args)
    exact = moments(*(x.double() for x in args))
    torch.testing.assert_close(found[:3], exact[:3], rtol=1e-6, atol=0, check_dtype=False)
    torch.testing.assert_close(found[3:], exact[3:], rtol=1e-4, atol=0, check_dtype=False)


def test_empty_and_0_dim_tensors(check):
    def degenerate(empty, one, x):
        return {
            "empty": (
                empty * 2,
                empty.sum(0),
                empty.sum(1),
                torch.cat([empty, x]),
                empty.T @ empty,
            ),
            "0-dim": (one.sum(), one.softmax(0), one * x, one.cumsum(0), one.argmax()),
        }

    check(degenerate, leaf(0, 5), leaf(()), leaf(2, 5))


def test_indexing(check):
    def indexing(x, rows, columns):
        return {
            "embedding": F.embedding(rows, x, padding_idx=1),
            "gather": (x.gather(1, columns), x.index_select(1, columns[0])),
            "advanced": (x[rows - 7], x[rows[:, None], columns[0]], x[:, columns]),
            "scatter": (x.scatter_add(1, columns, x), x.scatter(1, columns, 2.0)),
            "put": (x.index_add(0, rows, x[rows]), x.index_put((rows,), x[0], accumulate=True)),
        }

    check(
        indexing,
        leaf(7, 20),
        torch.randint(7, (9,)),
        torch.randint(20, (7, 20)),
        rtol=1e-5,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, i: F.embedding(i, x), IndexError, "index 5000 is out of range for size 4000"),
        (lambda x, i: x[:, 0][i], IndexError, "index 5000 is out of range"),
        (lambda x, i: x.index_add(0, i, x), IndexError, "index 5000 is out of range"),
        (lambda x, i: F.cross_entropy(x.T, i[-64:]), IndexError, "index 5000 is out of range"),
        (lambda x, i: x.long() // (i[:, None] - 5000), RuntimeError, "division by zero"),
    ],
)
def test_bad_data_in_a_threaded_kernel_is_an_error(compiled, function, error, message):
    x, indices = torch.randn(4000, 64), torch.arange(4000)
    library = graphopt.load(compiled(function, (x, indices), "--no-fallback"))
    with pytest.raises(error, match=message):
        library(x, indices.index_fill(0, torch.tensor(3999), 5000))
    torch.testing.assert_close(library(x, indices), function(x, indices), rtol=1e-4, atol=1e-4)


def test_losses(check):
    def losses(x, target, weight):
        return [
            F.cross_entropy(x, target, w, ignore_index=2, reduction=reduction)
            for w in (None, weight)
            for reduction in ("mean", "sum", "none")
        ], [
            *(loss(x, x.flip(0)) for loss in (F.mse_loss, F.smooth_l1_loss)),
            F.huber_loss(x, x.flip(1), delta=0.7),
            F.binary_cross_entropy_with_logits(x, weight.expand_as(x)),
            F.binary_cross_entropy(x.sigmoid(), weight.expand_as(x), weight),
        ]

    check(losses, leaf(9, 21), torch.arange(9), torch.rand(21))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_norms_and_pooling(check, memory_format):
    def layers(x, weight, bias, mean, variance):
        return {
            "layer": F.layer_norm(x, x.shape[2:]),
            "batch": [
                F.batch_norm(x, mean * 1, variance * 1, weight, bias, t) for t in (True, False)
            ],
            "group": F.group_norm(x, 3, weight, bias).contiguous(),
            "max": (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True)),
            "average": (
                F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
                F.avg_pool2d(x, 7, 1, 3),
                F.adaptive_avg_pool2d(x, (3, 5)),
            ),
        }

    x = leaf(3, 18, 9, 10).detach().to(memory_format=memory_format).requires_grad_()
    check(
        layers, x, leaf(18), leaf(18), torch.randn(18), torch.rand(18) + 0.5, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_convolutions_and_attention(check, dtype):
    def library_calls(x, weight, bias):
        a = x[0, 0]
        return {
            "products": (
                a @ a.T,
                x @ x.mT,
                torch.addmm(a[:, :1], a, a.T, beta=2, alpha=3),
                a @ a[0],
            ),
            "convolutions": (
                F.conv2d(F.pad(x, (0, 1, 2, 0)), weight, bias, 2, 0, 1, 2),
                F.conv_transpose2d(x, weight, None, 2, 1, 1, 2),
                F.conv1d(x[:, :2, 0], weight[:, :, 0], padding=2, dilation=2),
            ),
            "attention": (
                F.scaled_dot_product_attention(
                    x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True
                ),
                F.scaled_dot_product_attention(x, x, x, a.detach() @ a.detach().T > 0),
            ),
        }

    args = (leaf(2, 4, 9, 16, dtype=dtype), leaf(4, 2, 3, 3, dtype=dtype), leaf(4, dtype=dtype))
    check(library_calls, *args, **LONG_SUMS[dtype])


def test_a_half_norm_keeps_its_statistics_in_single_precision(check):
    x = (torch.randn(4, 64) * 4 + 300).bfloat16().requires_grad_()
    weight = torch.ones(64, requires_grad=True)
    check(lambda x, w: F.layer_norm(x, (64,), w, w), x, weight, rtol=0.02, atol=0.02)


def test_sizes_and_factors_computed_in_floating_point(check):
    def resize(x):
        return F.interpolate(x, scale_factor=1.5) / math.sqrt(4) * x.shape[2] ** -0.5

    check(resize, leaf(2, 3, 5, 7), also=[(leaf(3, 2, 8, 4),)])


def test_random_numbers(compiled):
    def draw(x):
        return F.dropout(x, 0.25), F.dropout(x, 0.25), torch.rand_like(x), torch.randn(x.shape)

    x = torch.ones(500, 401, requires_grad=True)
    library = graphopt.load(compiled(draw, (x,), "--no-fallback"))
    torch.manual_seed(1)
    first, second, uniform, normal = draws = library(x)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first != 0).float().mean().item() == pytest.approx(0.75, abs=0.005)
    assert (first == second).float().mean().item() == pytest.approx(0.75**2 + 0.25**2, abs=0.005)
    assert uniform.histc(10, 0, 1).div(x.numel()).tolist() == pytest.approx([0.1] * 10, abs=0.004)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.01)
    first.sum().backward()
    assert torch.equal(x.grad, first)

    assert not torch.equal(library(x)[0], first)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(1)
    again = library(x)
    torch.set_num_threads(threads)
    torch.testing.assert_close(again, draws, rtol=0, atol=0)


def test_an_integer_product_truncates_its_factors(compiled):
    def function(x):
        return torch.baddbmm(x, x, x, beta=2.5, alpha=0.6)

    x = torch.randint(9, (2, 3, 3))
    assert torch.equal(graphopt.load(compiled(function, (x,)))(x), function(x))


def test_other_ops_and_dtypes_run_in_libtorch(compiled, tmp_path):
    def function(x):
        return (x * 2).sort(1).values.exp(), torch.fft.rfft(x).T.abs()

    x = leaf(3, 8)
    library = graphopt.load(compiled(function, (x,), "--report", tmp_path / "report.json"))
    assert "aten.sort" in json.loads((tmp_path / "report.json").read_text())["fallbacks"]
    found, expected = library(x), function(x)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(a.sum() + b.sum(), x) for a, b in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("arch", ARCHES)
def test_operands_that_lie_across_the_rows(check, arch):
    def mixed(x, y):
        return {
            **{str(t): x.mT.to(t).contiguous() for t in (torch.float64, torch.bfloat16)},
            "narrow": [(x.detach() * 9).to(t).mT.contiguous() for t in (torch.int8, torch.int64)],
            "beside another": y + x.permute(0, 2, 1),
            "by rows": (y * x.mT).softmax(-1),
            "by columns": (y * x.mT).amax((0, 1)),
            "outermost": x.permute(2, 1, 0).contiguous(),
        }

    def example(batch, rows, columns):
        return leaf(batch, rows, columns), leaf(batch, columns, rows)

    others = [example(2, 3, 5), example(16, 256, 32), example(3, 513, 17)]
    check(mixed, *example(9, 600, 37), also=others, arch=arch)


@pytest.mark.parametrize("arch", ARCHES)
def test_powers_at_the_edges(check, arch):
    values = torch.cat([torch.tensor([*EDGES, 3.0, -3.0]), torch.rand(30) * 9])
    check(lambda a, b: (a[:, None] ** b, a**1.7, a[0] ** b[7]), values, values, arch=arch)


def test_a_long_vector_is_reduced_in_rows(check):
    report = check(lambda x: (x.sum(0, keepdim=True), x.amax()), torch.rand(3 << 15))
    assert report["arena_bytes"] > 0
