"""A graph follows the default dtype of its capture, whatever that of the process that runs it."""

import contextlib

import pytest
import torch

import graphopt


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def generated(i, flag):
    return {
        "factories": (torch.ones(3) / 3, torch.full((2,), 0.1), torch.eye(2), torch.zeros(2)),
        "ranges": (torch.arange(0, 1, 0.25), torch.linspace(0, 1, 5), torch.scalar_tensor(0.1)),
        "draws": (torch.rand(3) * 0, torch.randn(3) * 0),
        "division": (i / 7, i / i.flip(0), flag / 3, i.div(2.5, rounding_mode="floor")),
        "numbers": (i + 0.1, i * 0.1, i**0.5, i.clamp(2.5), torch.where(flag, 0.1, 0.2)),
        "comparisons": (i > 2.0**24 + 0.5, i == 2.0**24),
        "functions": (i.sqrt(), i.log(), i.sigmoid(), i.atan2(i), i.logsumexp(0)),
    }


def left_to_libtorch(i, _flag):
    return {
        "functions": (i.digamma(), i.lgamma(), (i % 5).i0()),
        "factories": (torch.logspace(0, 1, 3), torch.normal(2.0, 0.0, (3,))),
    }


def folded(i, _flag):
    table = torch.tensor([2**24 + 1, 3, 5])
    return table / 7 + i, table > 2.0**24 + 0.5, table.lgamma()


def in_branches(i, flag):
    return torch.cond(flag[0], lambda i: i / 7 + torch.ones(3), lambda i: i * 0.1, (i,))


def everything(*args):
    return {f.__name__: f(*args) for f in (generated, left_to_libtorch, folded, in_branches)}


ARGS = (torch.tensor([2**24 + 1, 2, 9]), torch.tensor([True, False, True]))


@pytest.mark.parametrize(
    ("captured", "running", "rtol"),
    [
        (torch.float64, torch.float32, 1e-14),
        (torch.float32, torch.float64, 1e-6),
        (torch.bfloat16, torch.float32, 2**-7),
    ],
)
def test_every_op_follows_the_default_of_the_capture(compiled, captured, running, rtol):
    with default_dtype(captured):
        library, expected = compiled(everything, ARGS), everything(*ARGS)
    with default_dtype(running):
        found = graphopt.load(library)(*ARGS)
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0)


def test_the_backend_follows_a_change_of_the_default():
    def function(i):
        return i / 7 + torch.ones(3)

    run = torch.compile(function, backend="graphopt")
    for dtype in (torch.float32, torch.float64):
        with default_dtype(dtype):
            torch.testing.assert_close(run(ARGS[0]), function(ARGS[0]), rtol=0, atol=0)


def test_verification_follows_the_default_of_the_capture(compiled):
    def function(i):
        return i / 7 + torch.ones(3)

    with default_dtype(torch.float64):
        library, expected = compiled(function, ARGS[:1], "--verify"), function(ARGS[0])
    torch.testing.assert_close(graphopt.load(library)(ARGS[0]), expected)
