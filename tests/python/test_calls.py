"""What holds of a compiled function, whether it came from graphopt.load or torch.compile."""

import collections
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from agreement import assert_agrees, leaf
from routes import build_by_each_route  # noqa: F401

Point = collections.namedtuple("Point", ["x", "y"])
TABLE = torch.arange(12.0).view(3, 4).t()[1:]


@torch.library.custom_op("calls_test::checked_cube", mutates_args=[])
def checked_cube(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise ArithmeticError("the cube of NaN")
    return x**3


checked_cube.register_fake(torch.empty_like)
checked_cube.register_autograd(
    lambda ctx, dy: 3 * checked_cube(dy).sign() * dy.abs() * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def smooth(x, w):
    return (x @ w).tanh().sin() * x


def nested(x, more):
    return {"point": Point(x.exp(), None), "rest": [x * more["w"] * more["k"], x.argmax(), "text"]}


def aliases(x, w):
    y = x * w
    return y, y[1:, 0], x.t(), x.detach()[1]


def mutation(x, state):
    state.mul_(0.5).add_(x.detach())
    return x * state.sum(), state[1]


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (nested, lambda: (leaf(3), {"w": leaf(3), "k": 2})),
        (aliases, lambda: (leaf(2, 3), leaf(3))),
        (mutation, lambda: (leaf(2, 3), torch.randn(2, 3))),
        (lambda x, unused: (x * TABLE).t(), lambda: (leaf(3, 3), leaf(2))),
        (lambda x, y: (y.add_(1), x.cos(), x[1:]), lambda: (torch.randn(3), torch.randn(3))),
    ],
    ids=["nested", "aliases", "mutation", "constant", "inference"],
)
def test_agrees_with_eager(build, function, args):
    assert_agrees(function, build(function, *args()), *args())


def test_autograd(build):
    x, w = leaf(5, 4), leaf(4, 4)
    function = build(smooth, x, w)

    def gradients(y, **options):
        return torch.autograd.grad(y.sum(), (x, w), **options)

    # Two forwards before one backward, each with an expanded tangent.
    torch.testing.assert_close(
        gradients(function(x, w) + function(2 * x, w)), gradients(smooth(x, w) + smooth(2 * x, w))
    )

    expected = gradients(smooth(x, w))
    y = function(x, w)
    for retain in (True, True, False):
        torch.testing.assert_close(gradients(y, retain_graph=retain), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(y)

    recomputed = checkpoint(function, x, w, use_reentrant=False)
    torch.testing.assert_close(gradients(recomputed), expected)

    first = gradients(function(x, w), create_graph=True)
    torch.testing.assert_close(first, expected)
    with pytest.raises(RuntimeError, match="double backward"):
        first[0].sum().backward()

    y = function(x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(y)


def test_threads(build):
    w = leaf(16, 16)
    batches = [leaf(32, 16) for _ in range(64)]
    function = build(smooth, batches[0], w)

    def step(function, x):
        return torch.autograd.grad(function(x, w).sum(), (x, w))

    step(function, batches[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: step(function, x), batches))
    torch.testing.assert_close(found, [step(smooth, x) for x in batches], atol=1e-4, rtol=1e-4)


def test_an_unused_output_has_a_zero_tangent(build):
    x = leaf(3)
    build(lambda x: (x.sin(), x.cos()), x)(x)[1].sum().backward()
    torch.testing.assert_close(x.grad, -x.sin())


def test_random_numbers_follow_the_seed(build):
    x = torch.ones(1000, requires_grad=True)
    function = build(lambda x: F.dropout(x, 0.5), x)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x), first)
    assert not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(x.grad, first)


def test_a_bad_index_is_an_index_error(build):
    table = leaf(4, 2)
    function = build(lambda table, rows: F.embedding(rows, table), table, torch.tensor([0, 3]))
    with pytest.raises(IndexError):
        function(table, torch.tensor([0, 4]))


def test_a_python_op_runs_and_raises_its_own_errors(build):
    x = leaf(3)
    function = build(lambda x: checked_cube(x + 1), x)
    assert_agrees(lambda x: (x + 1) ** 3, function, x)
    with pytest.raises(Exception, match="the cube of NaN"):
        function(x * torch.nan)
    y = function(x)
    with pytest.raises(Exception, match="the cube of NaN"):
        y.backward(torch.full((3,), torch.nan))
