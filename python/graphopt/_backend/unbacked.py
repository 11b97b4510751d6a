"""Sizes of inputs that mark_unbacked hides from Dynamo, so that one graph serves 1 and more."""

from collections.abc import Sequence

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
)

from graphopt._capture.layouts import Call, layout_may_matter
from graphopt._capture.size_one import squeezed_sizes
from graphopt._torch import assume, make_contiguous_strides_for


def unbacked_sizes(placeholders: Sequence[fx.Node]) -> dict[sympy.Symbol, int]:
    """Each with its value in the call that is being compiled."""
    found: dict[sympy.Symbol, int] = {}
    for node in placeholders:
        fake, argument = node.meta.get("example_value"), node.meta.get("grapharg")
        if isinstance(fake, Tensor) and argument and free_unbacked_symbols(fake):
            real = argument.example
            pairs = zip((*fake.shape, *fake.stride()), (*real.shape, *real.stride()), strict=True)
            found |= {
                size.node.expr: value
                for size, value in pairs
                if isinstance(size, torch.SymInt) and not size.node.has_hint()
                if size.node.expr.is_Symbol and isinstance(value, int)
            }
    return found


def exclude_ones(calls: Sequence[Call], symbols: Sequence[sympy.Symbol]) -> bool:
    """Where eager differs at 1, PyTorch traces what it does for larger sizes, and checks nothing.

    Returns whether there is such a size.
    """
    sizes = [*squeezed_sizes(calls)]
    for call in filter(layout_may_matter, calls):
        sizes += [] if _is_surely_row_major(call.operands[0]) else call.operands[0].shape
    sizes = [n for n in sizes if (used := free_unbacked_symbols(n)) and {*used} <= {*symbols}]
    for size in sizes:
        assume(size != 1)
    return bool(sizes)


def _is_surely_row_major(tensor: Tensor) -> bool:
    pairs = zip(tensor.stride(), make_contiguous_strides_for(tensor.shape), strict=True)
    return all(statically_known_true(found == dense) for found, dense in pairs)
