"""Memory that a step uses twice: nothing that a caller can still reach may be overwritten."""

import numpy
import pytest
import torch
from torch import nn

from agreement import leaf


def strictly(function, **options):
    return torch.compile(function, backend="graphopt", options={"fallback": False, **options})


class Source(torch.autograd.Function):
    """Hands on a tensor, and notes the gradient that comes back."""

    @staticmethod
    def forward(ctx, _, make, seen):
        ctx.seen = seen
        result = make()
        seen["input"] = result.data_ptr()
        return result

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen["gradient"] = gradient
        return gradient.sum(), None, None


def sine_sum(x):
    return x.sin().sum()


def test_a_gradient_takes_over_an_input_that_nothing_else_holds():
    values, seen, run = torch.randn(300, 100), {}, strictly(sine_sum)
    for _ in range(2):  # Dynamo may hold on to the input that it traced with
        run(Source.apply(leaf(()), values.clone, seen)).backward()
    assert seen["gradient"].data_ptr() == seen["input"]
    torch.testing.assert_close(seen["gradient"], values.cos())


@pytest.mark.parametrize("holder", ["itself", "a view", "its storage", "numpy", "the graph"])
def test_an_input_that_can_be_reached_is_left_alone(holder):
    values, seen, run = torch.randn(300, 100), {}, strictly(sine_sum)
    array = numpy.array(values.numpy())
    x = Source.apply(
        leaf(()), (lambda: torch.from_numpy(array)) if holder == "numpy" else values.clone, seen
    )
    loss = run(x)
    held = {"itself": x, "a view": x.detach()[1:], "its storage": x.untyped_storage()}.get(holder)
    del x
    loss.backward(retain_graph=holder == "the graph")
    assert seen["gradient"].data_ptr() != seen["input"]
    del held


def network():
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.Tanh())))


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


def test_gradients_use_the_arena_and_survive_later_steps():
    model, x = network(), torch.randn(512, 128)
    run = strictly(model)

    def step(function, inputs):
        model.zero_grad()
        function(inputs).square().mean().backward()
        return gradients_of(model)

    expected, found = step(model, x), step(run, x)
    # Only a piece of another block can start in the middle of a page.
    assert any(gradient.data_ptr() % 4096 for gradient in found if gradient.dim() == 2)
    for _ in range(3):
        later = step(run, x * 2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(later, step(model, x * 2))
    assert all(g.untyped_storage().nbytes() == g.nbytes for g in found)


def test_gradients_accumulate():
    model, batches = network(), torch.randn(3, 512, 128)
    totals = []
    for function in (model, strictly(model)):
        model.zero_grad()
        for batch in batches:
            function(batch).square().mean().backward()
        totals.append(gradients_of(model))
    torch.testing.assert_close(*totals)
