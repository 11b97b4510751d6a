"""A call that fails leaves its inputs as eager would."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from graphopt._native import extension
from routes import build_by_each_route  # noqa: F401


@torch.library.custom_op("failed_calls_test::checked", mutates_args=())
def checked(index: torch.Tensor) -> torch.Tensor:
    if index.max() > 3:
        raise IndexError("too large")
    return index.float()


checked.register_fake(lambda index: torch.empty_like(index, dtype=torch.float32))


def fused_with_the_write(a, b, index):
    a += b[index]


def between_two_writes(a, b, index):
    old = a * 2
    a.add_(1)
    rows = b[index]
    b.mul_(2)
    return rows + old


def after_writes_through_views(a, b, index):
    a[3].fill_(7)
    a.T[::2].mul_(3)
    return F.embedding(index, b).sum() + a.sum()


def before_a_copy(a, b, index):
    new = a * 2
    loss = F.cross_entropy(a[:, :4], index)
    a.copy_(new)
    return loss


def between_writes_to_one_input(a, b, index):
    a.add_(1)
    a[0].mul_(2)
    rows = b[index] + a
    a.mul_(rows)
    return rows


def in_a_custom_op(a, b, index):
    b.sub_(a[:4])
    a.add_(checked(index)[:, None])


def in_a_division(a, b, index):
    b.neg_()
    a.copy_((index // (index - 9))[:, None])


@pytest.mark.parametrize(
    "function",
    [
        fused_with_the_write,
        between_two_writes,
        after_writes_through_views,
        before_a_copy,
        between_writes_to_one_input,
        in_a_custom_op,
        in_a_division,
    ],
)
def test_the_writes_before_the_failure_are_made_and_no_others(build, function):
    start = torch.randn(64, 16), torch.randn(4, 16), torch.randint(4, [64])

    def outcome(run, fails):
        args = [x.clone() for x in start]
        if not fails:
            return run(*args), args
        args[2][40] = 9
        with pytest.raises((IndexError, RuntimeError)):
            run(*args)
        assert all(x._version > 0 or x.equal(old) for x, old in zip(args, start, strict=True))
        return args

    run = build(function, *(x.clone() for x in start))
    for fails in (False, True):
        torch.testing.assert_close(outcome(run, fails), outcome(function, fails))


def test_a_write_that_autograd_sees_is_made_before_the_failure():
    def function(h, table, index):
        return h.mul_(2) + table[index]

    run, x = torch.compile(function, backend="graphopt"), torch.ones(2, requires_grad=True)
    run(x * 1, torch.ones(3), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        run(h := x * 1, torch.ones(3), torch.tensor([0, 9]))
    assert h.tolist() == [2, 2]


def scaled_sum(a, b):
    return a.mul_(2) + b


@pytest.mark.parametrize(
    "halves",
    [lambda x: x.chunk(2, 1), lambda x: (x[:, ::2], x[:, 1::2]), lambda x: (x[1::2], x[::2])],
)
@pytest.mark.parametrize("build", ["load", "backend"], indirect=True)
def test_views_that_interleave_may_be_written(build, halves):
    x, y = torch.arange(24.0).view(4, 6), torch.arange(24.0).view(4, 6)
    run = build(scaled_sum, *halves(x.clone()))
    torch.testing.assert_close((run(*halves(x)), x), (scaled_sum(*halves(y)), y))


def test_the_backend_runs_inputs_that_have_come_to_overlap_eagerly():
    run = torch.compile(scaled_sum, backend="graphopt")
    run(torch.ones(4), torch.ones(4))
    x, y = torch.arange(5.0), torch.arange(5.0)
    with pytest.warns(UserWarning, match="share memory"):
        torch.testing.assert_close((run(x[1:], x[:-1]), x), (scaled_sum(y[1:], y[:-1]), y))


def test_overlap_is_exact():
    base = torch.arange(4 * 6).view(4, 6)
    slices = [slice(start, stop, step) for start, stop, step in ((0, 2, 1), (1, 6, 2), (2, 6, 3))]
    views = [x[rows, columns] for x in (base, base.T) for rows in slices for columns in slices]
    for a, b in itertools.product(views, repeat=2):
        assert extension.may_overlap(a, b) == bool(
            {*a.flatten().tolist()} & {*b.flatten().tolist()}
        )
