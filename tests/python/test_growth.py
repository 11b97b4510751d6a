"""Long chains, unrolled loops and huge sizes: nothing may overflow, or grow faster than the job."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from cli import succeed


def chain(link, length):
    def function(x):
        for step in range(length):
            x = link(x, step)
        return x * 2

    return function


def survey(graph, *flags):
    """The report, and the source."""
    source, report = graph.with_suffix(".cpp"), graph.with_name("report.json")
    succeed(graph, "--emit=source", "-o", source, "--report", report, *flags)
    return json.loads(report.read_text()), source.read_text()


def built(graph, *flags):
    succeed(graph, "-o", graph.with_suffix(".so"), *flags)
    return graph.with_suffix(".so")


class Whole(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(*inputs)


def written(folder, lines):
    path = folder / "graph.ir"
    path.write_text("\n".join(lines))
    return path


# Each link is a line of IR or a few, from %x to %y, and the same in eager. The IR leaves all the
# reasoning about sizes to graphopt, where a capture would have PyTorch's guards.
LINKS = {
    "transpose": (
        '%t = aten.t(%x)\n%c = aten.clone(%t, memory_format=memory_format("contiguous_format"))\n'
        "%y = aten.view(%c, [m, n])",
        lambda x, _: x.T.reshape(x.shape),
    ),
    "flat roll of a flip": (
        "%f = aten.flip(%x, [0])\n%y = aten.roll(%f, [3])",
        lambda x, _: x.flip(0).roll(3),
    ),
    "reflection": (
        "%y = aten.reflection_pad1d(%x, [1, 0])",
        lambda x, _: F.pad(x, (1, 0), mode="reflect"),
    ),
    "difference": (
        "%a = aten.slice.Tensor(%x, 1, 1)\n%b = aten.slice.Tensor(%x, 1, 0, -1)\n"
        "%y = aten.sub.Tensor(%a, %b)",
        lambda x, _: x[:, 1:] - x[:, :-1],
    ),
    "pad and crop": (
        "%p = aten.constant_pad_nd(%x, [2, 0])\n%y = aten.slice.Tensor(%p, 1, 1, -2)",
        lambda x, _: F.pad(x, (2, 0))[:, 1:-2],
    ),
    "unshuffle": (
        "%a = aten.slice.Tensor(%x, 1, 0, None, 2)\n%b = aten.slice.Tensor(%x, 1, 1, None, 2)\n"
        "%y = aten.cat([%a, %b], 1)",
        lambda x, _: torch.cat([x[:, ::2], x[:, 1::2]], 1),
    ),
    "repeat and stride": (
        "%r = aten.repeat(%x, [1, 2])\n%y = aten.slice.Tensor(%r, 1, 1, -1, 2)",
        lambda x, _: x.repeat(1, 2)[:, 1:-1:2],
    ),
    "pool": (
        "%u = aten.unsqueeze(%x, 0)\n%p = aten.avg_pool2d(%u, [1, 1], [1, 2])\n"
        "%y = aten.select.int(%p, 0, 0)",
        lambda x, _: x[:, ::2],
    ),
}


def chained_graph(folder, name, length, symbols=("symbol m = 6 min 2", "symbol n = 300 min 2")):
    lines = [*symbols, "argument %x0: f32[m, n]"]
    for step in range(length):
        link = LINKS[name][0].replace("%", f"%s{step}_")
        lines.append(
            link.replace(f"%s{step}_x", f"%x{step}").replace(f"%s{step}_y", f"%x{step + 1}")
        )
    return written(folder, [*lines, f"%out = aten.mul.Tensor(%x{length}, 2)", "output %out"])


@pytest.mark.parametrize("name", LINKS)
def test_a_chain_is_right_at_any_size(name, tmp_path):
    loaded = graphopt.load(built(chained_graph(tmp_path, name, 14)))
    for sizes in (6, 300), (2, 2), (3, 11), (401, 377), (2, 70_001), (9001, 3):
        x = torch.randint(-2, 3, sizes).float()
        assert torch.equal(loaded(x), chain(LINKS[name][1], 14)(x)), sizes


@pytest.mark.parametrize("name", LINKS)
def test_a_chains_source_grows_linearly(name, tmp_path):
    none, short, long = (len(survey(chained_graph(tmp_path, name, n))[1]) for n in (0, 40, 80))
    assert long - none < 2.6 * (short - none)


def test_a_chain_of_fixed_sizes_and_its_gradient(compiled):
    function = chain(lambda x, step: x.transpose(0, 1 + step % 2).reshape(x.shape), 16)
    x = torch.randn(101, 37, 53, requires_grad=True)
    found, expected = graphopt.load(compiled(function, (x,)))(x), function(x)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(y, x, x.detach())[0] for y in (found, expected)))


HUGE = {
    "elements": ("%e = aten.expand(%x, [n, n, n])\n%y = aten.sum(%e)", 2**22),
    "bytes": ("%e = aten.expand(%x, [n, n])\n%y = aten.sin(%e)", 2**31),
    "elements that wrap to 0": ("%e = aten.expand(%x, [n, n])\n%y = aten.sin(%e)", 2**32),
    "arena": (
        "%e = aten.expand(%x, [n, n])\n%c = aten.cumsum(%e, 0)\n%y = aten.select.int(%c, 0, 0)",
        2**29 + 1,
    ),
    "guard": ("guard n*n*n*n*n != 243\n%y = aten.sum(%x)", 2**13),
    "number": ("%y = aten.mul.Tensor(%x, n*n*n*n*n)", 2**13),
    "rounded size": ("%y = aten.mul.Tensor(%x, floor(float(n) ** 7.0))", 2**10),
}


@pytest.mark.parametrize("name", HUGE)
def test_what_64_bits_cannot_hold_is_refused(name, tmp_path):
    body, size = HUGE[name]
    stride = int(size < 2**24)  # A larger input must not need memory.
    lines = ["symbol n = 5 min 2", f"argument %x: f32[n]{{{stride}}}", body, "output %y"]
    loaded = graphopt.load(built(written(tmp_path, lines)))
    with pytest.raises((RuntimeError, graphopt.Error), match=f"overflows 64 bits, with n = {size}"):
        loaded(torch.ones(size if stride else 1).expand(size))
    assert loaded(torch.ones(6 if stride else 1).expand(6)).isfinite().all()


def test_an_index_that_64_bits_cannot_hold_is_refused(tmp_path):
    """The tensors' bytes fit, but the second transpose divides a product of three sizes."""
    graph = chained_graph(tmp_path, "transpose", 2)
    outer_sum = "argument %a: f32[m, 1]\nargument %b: f32[n]\n%x0 = aten.add.Tensor(%a, %b)"
    graph.write_text(graph.read_text().replace("argument %x0: f32[m, n]", outer_sum))
    with pytest.raises((RuntimeError, graphopt.Error), match="an index or a byte count overflows"):
        graphopt.load(built(graph))(torch.ones(2**22, 1), torch.ones(2**22))


def store_column(x, step):
    return x.select_scatter(x[:, step].cos(), 1, step + 1) @ torch.eye(x.shape[1])


STEPS = {
    "row": lambda x, step: (x + x[step]).tanh().cumsum(1),
    "column": store_column,
    "factor": lambda x, step: (x * (1 + step / 64) - step).sin().cumsum(1),
    "integer": lambda x, step: (x.long() + (step << 33)).cumsum(1).remainder(7).float(),
    "diagonal": lambda x, step: x.tril(step - 9).add(x).sin().cumsum(1),
    "shift": lambda x, step: x.roll(step + 1, 1).sin().cumsum(1),
    "prefix": lambda x, step: (x + x[:, : step + 5].amax(1, keepdim=True)).sin().cumsum(1),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_steps_of_an_unrolled_loop_share_their_kernels(name, tmp_path):
    function, graph = chain(STEPS[name], 48), tmp_path / "in.json"
    x = torch.randn(50, 60, dtype=torch.float32)
    graphopt.export(function, (x,), graph)
    # On a GPU, the length of a row decides how threads share it.
    for target in ["cpu"] if name == "prefix" else ["cpu", "cuda"]:
        assert survey(graph, "--target", target)[0]["distinct_kernels"] < 20, target


def test_shared_kernels_get_their_own_constants(tmp_path):
    def function(x):
        return [link(x, step) for link in STEPS.values() for step in range(8)] + [
            STEPS["prefix"](x, step) for step in range(8, 48)
        ]

    graph, x = tmp_path / "in.json", torch.randn(50, 60)
    graphopt.export(function, (x,), graph)
    torch.testing.assert_close(graphopt.load(built(graph))(x), function(x), atol=1e-4, rtol=1e-4)


def test_offsets_that_depend_on_a_symbol_share_a_kernel(tmp_path):
    def function(x):
        state = x[0]
        for step in range(1, 24):
            state = (state + x[step]).tanh().cumsum(1)
        return state

    graph = tmp_path / "in.json"
    graphopt.export(function, (torch.randn(24, 3, 8),), graph, dynamic=({1: "b"},))
    assert survey(graph)[0]["distinct_kernels"] < 4
    x = torch.randn(24, 5, 8)
    torch.testing.assert_close(graphopt.load(built(graph))(x), function(x))


def test_a_few_sizes_and_divisors_stay_in_the_code(tmp_path):
    lines = [f"argument %x{n}: f32[4, {n}]\n%y{n} = aten.cumsum(%x{n}, 1)" for n in (48, 80)]
    lines += [
        f"%q{d} = aten.div.Tensor(%x48, {d}.0)\n%y{d} = aten.cumsum(%q{d}, 1)" for d in (2, 8)
    ]
    report, _ = survey(written(tmp_path, [*lines, *(f"output %y{n}" for n in (48, 80, 2, 8))]))
    assert report["distinct_kernels"] == 4


def test_a_wide_cat_with_many_readers(tmp_path):
    """Fusion that is cubic in the operands would take a quarter of an hour over this."""
    count = 4000
    lines = [f"argument %x{n}: f32[8, 16]" for n in range(count)]
    lines.append(f"%c = aten.cat([{', '.join(f'%x{n}' for n in range(count))}], 1)")
    for n in range(count):
        lines += [f"%s{n} = aten.slice.Tensor(%c, 1, {n}, {n + 9})", f"%y{n} = aten.tanh(%s{n})"]
    report, _ = survey(written(tmp_path, [*lines, *(f"output %y{n}" for n in range(count))]))
    assert report["distinct_kernels"] < 8


def test_no_kernel_of_a_pointwise_chain_is_long(tmp_path):
    def longest_kernel(length):
        lines = ["argument %x0: f32[33, 100]"]
        for n in range(length):
            lines.append(f"%x{n + 1} = aten.{('tanh', 'gelu', 'sin')[n.bit_count() % 3]}(%x{n})")
        source = survey(written(tmp_path, [*lines, f"output %x{length}"]))[1]
        return max(len(text.split("\n}\n")[0]) for text in source.split("\nbool kernel_")[1:])

    assert longest_kernel(1600) < 1.5 * longest_kernel(100)
