"""A dispatched op's operands and results are not copied, and it may still keep them."""

import pytest
import torch

import graphopt
from agreement import assert_agrees, leaf

LIBRARY = torch.library.Library("dispatched", "DEF")
LIBRARY.define("f(Tensor x) -> Tensor")
torch.library.register_fake("dispatched::f", lambda x: torch.empty_like(x), lib=LIBRARY)
torch.library.register_autograd("dispatched::f", lambda _, dy: dy * 2, lib=LIBRARY)
KERNEL = [lambda x: x * 2]
LIBRARY.impl("f", lambda x: KERNEL[0](x), "CompositeExplicitAutograd")
f = torch.ops.dispatched.f


def chain(x):
    return f(f(f(x).sin()))


def saves_each(x):
    y = f(x.cos())
    return (f(y.sin()) * y).tanh()


@pytest.fixture(scope="module")
def libraries(compiled):
    return {
        g: graphopt.load(compiled(g, (leaf(40, 500),), dynamic=True)) for g in (chain, saves_each)
    }


@pytest.fixture(autouse=True)
def plain_kernel():
    KERNEL[0] = lambda x: x * 2


def test_results_and_operands_stay_where_they_are(libraries):
    given, made = [], []

    def kernel(x):
        y = x * 2
        given.append(x.data_ptr())
        made.append(y.data_ptr())
        return y

    KERNEL[0] = kernel
    x = leaf(40, 500)
    result = libraries[chain](x)
    assert (given[0], given[2], result.data_ptr()) == (x.data_ptr(), made[1], made[2])


@pytest.mark.parametrize("function", [chain, saves_each])
def test_what_an_op_keeps_stays_as_it_was(libraries, function):
    kept = []

    def kernel(x):
        y = x * 2
        kept.extend((tensor, tensor.clone()) for tensor in (x, y))
        return y

    KERNEL[0] = kernel
    for rows in (40, 3, 40):
        assert_agrees(function, libraries[function], leaf(rows, 500))
    kept.clear()
    for _ in range(3):
        result = libraries[function](leaf(40, 500))
        result.sum().backward()
    assert all(torch.equal(tensor, copy) for tensor, copy in kept)


def into_own_buffer(x, buffer=torch.empty(40 * 500)):  # noqa: B008
    return torch.mul(x, 2, out=buffer[: x.numel()].view_as(x))


@pytest.mark.parametrize(
    "kernel",
    [
        into_own_buffer,
        lambda x: (x.t().contiguous() * 2).t(),
        lambda x: torch.cat([x, x * 2])[len(x) :],
        lambda x: torch.from_numpy(x.detach().numpy() * 2),
        lambda x: (x * -2)._neg_view(),
    ],
)
def test_a_result_that_cannot_be_adopted_is_copied(libraries, kernel):
    x = leaf(40, 500)
    expected = saves_each(x)
    KERNEL[0] = kernel
    found = libraries[saves_each](x)
    libraries[saves_each](leaf(40, 500))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_backward_runs_twice_and_after_other_calls(libraries):
    x = leaf(40, 500)
    expected = torch.autograd.grad(saves_each(x).sum(), x)
    loss = libraries[saves_each](x).sum()
    for _ in range(2):
        libraries[saves_each](leaf(40, 500)).sum().backward()
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)


def test_held_values_pass_through_aotautograds_own_wrapper():
    def function(x):
        y = saves_each(x)
        return y, y[1:], x.t()

    assert_agrees(function, torch.compile(function, backend="graphopt"), leaf(40, 500))
