"""Compares a compiled function with eager."""

import torch
from torch.utils import _pytree as pytree


def leaf(*sizes):
    return torch.randn(*sizes, requires_grad=True)


def observe(function, args):
    """All that a caller can see of one forward and backward pass, on copies of the arguments."""
    args = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args
    )
    result = function(*args)
    inputs = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    outputs = [y for y in pytree.tree_leaves(result) if isinstance(y, torch.Tensor)]
    generator = torch.Generator().manual_seed(0)
    if differentiable := [y for y in outputs if y.requires_grad]:
        tangents = [
            torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in differentiable
        ]
        torch.autograd.backward(differentiable, tangents)
    storages = [tensor.untyped_storage().data_ptr() for tensor in inputs + outputs]
    tensors = {"outputs": outputs, "inputs": inputs, "gradients": [x.grad for x in inputs]}
    facts = {
        "result": pytree.tree_map_only(
            torch.Tensor, lambda y: (y.stride(), y.requires_grad), result
        ),
        "type": type(result),
        "aliases": [storages.index(storage) for storage in storages],
        "mutated": [x._version > 0 for x in inputs],
    }
    return tensors, facts


def assert_agrees(function, compiled, *args):
    (expected, expected_facts), (found, facts) = observe(function, args), observe(compiled, args)
    torch.testing.assert_close(found, expected)
    assert facts == expected_facts
