"""Spells `scores += bias` as `scores = scores + bias`, where only that line sees the product.

Tracing makes a batched product a view, which it is not in eager. Autograd hides the gradients
around a write to a view, and then no rule could replace the attention that it is part of.
"""

import operator

import torch
from torch import fx

from graphopt._torch import FakeTensor

_PURE = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}


def spare_products_from_writes(module: fx.GraphModule) -> None:
    fresh = {node for node in module.graph.nodes if node.target in (torch.matmul, operator.matmul)}
    writes = [node for node in module.graph.nodes if node.target in _PURE]
    has_changed = False
    for write in writes:
        product, result = write.args[0], write.meta.get("example_value")
        if product not in fresh or len(product.users) > 1 or type(result) is not FakeTensor:
            continue
        write.target = _PURE[write.target]
        readers = list(write.users)
        # A write does not promote its tensor's type.
        with module.graph.inserting_after(write):
            cast = module.graph.call_method("to", (write, result.dtype))
        cast.meta.update(write.meta)
        for reader in readers:
            reader.replace_input_with(write, cast)
        fresh.add(cast)
        has_changed = True
    if has_changed:
        module.recompile()
