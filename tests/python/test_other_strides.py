"""Inputs whose strides are not the example's."""

import pytest
import torch
from torch import nn

import graphopt

LAYOUTS = {
    "transposed": lambda n: torch.randn(6, n).T,
    "sliced": lambda n: torch.randn(n + 1, 14)[1:, 2::2],
    "expanded": lambda n: torch.randn(6).expand(n, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_and_gradients_are_eagers(compiled, layout):
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh())
    loaded = graphopt.load(
        compiled(model, torch.randn(3, 6).requires_grad_(), dynamic=({0: "n"},)), model
    )
    x = LAYOUTS[layout](4).requires_grad_()
    results = [
        (y := f(x), *torch.autograd.grad(y.square().sum(), [x, *model.parameters()]))
        for f in (loaded, model)
    ]
    torch.testing.assert_close(*results)


def update(x, index):
    x.mul_(2)
    return x[index].sum()


def test_a_written_input_is_written_back_even_if_the_call_fails(compiled):
    loaded = graphopt.load(compiled(update, (torch.randn(3, 6), torch.tensor([1]))))
    base = torch.randn(4, 14)
    expected = base.clone()
    torch.testing.assert_close(
        *(f(x[1:, 2::2], torch.tensor([2])) for f, x in ((loaded, base), (update, expected)))
    )
    for function, x in (loaded, base), (update, expected):
        with pytest.raises(IndexError):
            function(x[1:, 2::2], torch.tensor([7]))
    assert torch.equal(base, expected)
    with pytest.raises(RuntimeError, match="strides"):
        loaded(LAYOUTS["expanded"](3), torch.tensor([2]))


def test_frozen_weights_may_have_other_strides(compiled):
    model, x = nn.Linear(6, 6).requires_grad_(False), torch.randn(9, 6)
    loaded = graphopt.load(compiled(model, x, "--freeze"), model)
    model.weight = nn.Parameter(LAYOUTS["transposed"](6), requires_grad=False)
    torch.testing.assert_close(loaded(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:],
        lambda x: x * x.stride(0),
        lambda x: x + 1 if x.is_contiguous() else x - 1,
        lambda x: x.contiguous().add_(1).sum(),
        lambda x: x.as_strided((2, 2), (1, 2)) + 1,
    ],
)
def test_a_model_that_depends_on_strides_refuses_others(compiled, function):
    loaded = graphopt.load(compiled(function, torch.randn(3, 6)))
    with pytest.raises(RuntimeError, match="expected strides"):
        loaded(LAYOUTS["transposed"](3))
