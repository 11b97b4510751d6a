"""What eager refuses, graphopt refuses; and factors are treated as eager treats them."""

import subprocess

import pytest
import torch
import torch.nn.functional as F

import graphopt

NAN, INF = torch.nan, torch.inf


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda p: F.binary_cross_entropy(p, torch.ones(40)), 0.5, [1.5, -0.1, NAN]),
        (lambda t: F.binary_cross_entropy(torch.ones(40) / 2, t), 1.0, [255.0, -1.0, NAN]),
        (torch.bernoulli, 1.0, [1.1, -0.1, NAN]),
        (lambda std: torch.normal(0.0, std), 0.0, [-1.0]),
        (lambda i: F.one_hot(i, 4), 3, [4, -1]),
        (lambda i: F.nll_loss(torch.ones(40, 4), i), 3, [4, -1]),
        (lambda i: i[0].expand(4)[i], 3, [4, -5]),
        (lambda i: F.embedding(i, torch.ones(4, 2)), 3, [4, -1]),
        (lambda i: (7 % i, torch.fmod(i, i)), 3, [0]),
        (lambda x: x.half().masked_fill(x > 0, x[-1]), -INF, [-1e9]),
        (lambda i: i.byte().masked_fill(i > 0, i[-1]), -1, [256]),
    ],
)
def test_a_bad_value_raises(compiled, function, good, bad):
    x = torch.full((40,), good)
    library = graphopt.load(compiled(function, (x,)))
    for value in bad:
        spoiled = x.index_fill(0, torch.tensor(39), value)
        with pytest.raises((RuntimeError, IndexError)) as eagers:
            function(spoiled)
        with pytest.raises(eagers.type):
            library(spoiled)
    torch.testing.assert_close(library(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.long() ** -1,
        lambda x: torch.full_like(x, 300, dtype=torch.int8),
    ],
)
def test_a_bad_argument_raises_eagers_error(function):
    x = torch.ones(3)
    with pytest.raises(RuntimeError) as eagers:
        function(x)
    with pytest.raises(RuntimeError, match=str(eagers.value)[:30]):
        torch.compile(function, backend="graphopt")(x)


def test_a_negative_bound_on_unsigned_integers_means_what_it_does_in_this_release():
    def function(x):
        return x.clamp(-1, 2), x.clamp_min(-3)

    x = torch.tensor([0, 1, 200], dtype=torch.uint8)
    torch.testing.assert_close(torch.compile(function, backend="graphopt")(x), function(x))


INPUTS = {"x": "f32[4, 4]", "d": "f64[4, 4]", "h": "f16[4, 4]", "n": "i8[4, 4]", "m": "bool[4, 4]"}
INPUTS |= {"i": "i64[4]", "s": "i16[4]", "v": "f32[4]", "w": "f64[4]", "image": "f32[1, 1, 8, 8]"}
INPUTS |= {"u": "u8[4]"}


@pytest.mark.parametrize(
    ("call", "valid", "invalid"),
    [
        ("add.Tensor(%n, %n, alpha={})", "127", "128"),
        ("add.Tensor(%n, %n, alpha={})", "2", "2.5"),
        ("clamp(%h, {})", "65504.0", "1e9"),
        ("clamp(%u, {}, 2)", "0", "-1"),
        ("constant_pad_nd(%n, [1, 1], {})", "-128", "-129"),
        ("bernoulli.p(%x, {})", "1.0", "1.5"),
        ("normal_functional(%x, 0.0, {})", "0.0", "-1.0"),
        ("softshrink(%x, {})", "0.0", "-0.5"),
        ("huber_loss(%x, %x, 1, {})", "0.5", "0.0"),
        ("avg_pool2d(%image, [3, 3], [1, 1], {})", "[1, 1]", "[2, 2]"),
        ("addmm({}, %x, %x)", "%x", "%d"),
        ("index_add(%x, 0, %i, {})", "%x", "%d"),
        ("index_select(%x, 0, {})", "%i", "%s"),
        ("masked_fill.Scalar(%x, {}, 0)", "%m", "%n"),
        ("nll_loss_forward(%x, %i, {}, 1, -100)", "%v", "%w"),
        ("relu({})", "%n", "%m"),
        ("mean({})", "%x", "%n"),
    ],
)
def test_no_code_is_generated_for_a_call_that_eager_refuses(tmp_path, call, valid, invalid):
    def status(argument):
        results = "%y, %z" if call.startswith("nll") else "%y"
        lines = [f"argument %{name}: {kind}" for name, kind in INPUTS.items()]
        lines += [f"{results} = aten.{call.format(argument)}", "output %y"]
        (tmp_path / "in.ir").write_text("\n".join(lines))
        flags = ["--no-fallback", "--emit", "ir", "--opset", "lowered", "-o", "out.ir"]
        command = ["graphopt", "in.ir", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    assert status(valid) == 0
    assert status(invalid) in (2, 3)


def updates(addend, a, b, **factors):
    return {
        "addmm": torch.addmm(addend, a, b, **factors),
        "baddbmm": torch.baddbmm(addend[None], a[None], b[None], **factors),
        "addbmm": torch.addbmm(addend, a[None], b[None], **factors),
        "addmv": torch.addmv(addend[0], a, b[0], **factors),
        "addr": torch.addr(addend, a[0], b[0], **factors),
        "outer": torch.addmm(addend, a[:, :1], b[:1], **factors),
    }


@pytest.mark.parametrize(("size", "dtype"), [(2, torch.float32), (24, torch.bfloat16)])
def test_factors_of_zero_hide_what_eager_hides(compiled, size, dtype):
    def function(finite, spoiled):
        neither = updates(spoiled, spoiled, finite, alpha=0, beta=0)
        if dtype == torch.bfloat16:
            del neither["baddbmm"]  # On some CPUs, eager's result differs from call to call.
        return (
            updates(finite, spoiled, finite, alpha=0),
            updates(spoiled, finite, finite, beta=0),
            neither,
            torch.add(finite, spoiled, alpha=0),
        )

    finite = torch.ones(size, size, dtype=dtype)
    library = graphopt.load(compiled(function, (finite, finite.clone())))
    for value in (NAN, INF):
        args = (finite, finite * value)
        torch.testing.assert_close(library(*args), function(*args), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_factors_in_half_types_are_rounded_where_eager_rounds_them(compiled, dtype):
    def function(a, b, c, number):
        products = updates(a, b, c, alpha=0.7, beta=0.3)
        del products["addbmm"]  # which libtorch runs
        return products | {
            "add": torch.add(a, b, alpha=0.3),
            "sub": torch.sub(a, b, alpha=1.7),
            "rsub": torch.rsub(a, 0.7, alpha=0.3),
            "addcmul": torch.addcmul(a, b, c, value=0.3),
            "addcdiv": torch.addcdiv(a, b, c, value=0.3),
            "lerp": a.lerp(b, 0.3),
            "index_add": a.index_add(0, torch.arange(64), b, alpha=0.3),
            "a factor after": a * number,
            "a factor before": number * b,
            "trunc": a.div(b, rounding_mode="trunc"),
            "a product beyond f16": torch.addmm(a, b * 256, c * 256, alpha=2**-16),
        }

    args = (*(torch.randn(64, 64).to(dtype) for _ in range(3)), torch.tensor(0.3))
    found = graphopt.load(compiled(function, args, "--no-fallback"))(*args)
    for name, expected in function(*args).items():
        # Eager's sums in f32 have another order, which now and then tips a rounding.
        assert (found[name] != expected).float().mean() < 0.02, name
        torch.testing.assert_close(found[name], expected, msg=name)
