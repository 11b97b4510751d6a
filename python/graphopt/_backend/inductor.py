"""TorchInductor as the code generator for one graph of ATen ops."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphopt._fx.builder import DECLARED_LAYOUTS
from graphopt._torch import (
    TracingContext,
    detect_fake_mode,
    disable_autocast,
    inductor_compile,
    pytree,
    tracing,
)


@dataclass(frozen=True)
class _Call:
    op: Callable[..., Any]
    arguments: Any  # args and kwargs, with a _Slot for each tensor and size
    results: list[tuple[torch.dtype, torch.device, int]]  # each with its rank


@dataclass(frozen=True)
class _Slot:
    is_tensor: bool
    index: int


# By their descriptions, which are all that Inductor's caches see of them.
_calls: dict[str, _Call] = {}


def compile_with_inductor(
    module: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None
) -> Any:
    """Inductor's caches go by the graph that it is given, and so notice any change of a rule."""
    # Inductor runs AOTAutograd again, which must leave the outer run's context alone.
    context = TracingContext(detect_fake_mode(example_inputs))
    with tracing(context), torch.no_grad(), disable_autocast():
        return inductor_compile(module, list(example_inputs), mode)


def with_fake_kernels(module: fx.GraphModule) -> fx.GraphModule:
    """Inductor needs one for every op, while for graphopt a rule file's declaration does."""
    if any(DECLARED_LAYOUTS in node.meta for node in module.graph.nodes):
        return fx.GraphModule(module, _with_typed_calls(module.graph))
    return module


def _allocate(name: str, tensors: list[Tensor], sizes: list[int], layouts: list[int]) -> Any:
    return [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for (dtype, device, _), shape, strides in _layouts(name, layouts)
    ]


def _layouts(name: str, layouts: list[int]) -> list[tuple[Any, list[int], list[int]]]:
    numbers = iter(layouts)
    return [
        (result, *([next(numbers) for _ in range(result[2])] for _ in range(2)))  # type: ignore[misc]
        for result in _calls[name].results
    ]


def _run(name: str, tensors: list[Tensor], sizes: list[int], layouts: list[int]) -> list[Tensor]:
    call = _calls[name]
    args, kwargs = pytree.tree_map_only(
        _Slot, lambda slot: (tensors if slot.is_tensor else sizes)[slot.index], call.arguments
    )
    given = [x for x in pytree.tree_leaves(call.op(*args, **kwargs)) if x is not None]
    results = []
    for x, ((dtype, _, _), shape, strides) in zip(given, _layouts(name, layouts), strict=True):
        if (x.dtype, [*x.shape]) != (dtype, shape):
            raise RuntimeError(
                f"{call.op} is declared to give {dtype}{shape}, but gave {x.dtype}{[*x.shape]}"
            )
        results.append(
            x if [*x.stride()] == strides else x.new_empty_strided(shape, strides).copy_(x)
        )
    return results


@functools.cache
def _typed_call() -> Any:
    """Stands in for an op that has no fake kernel. Its arguments say what its results are."""
    op = torch.library.custom_op("graphopt_rules::call", _run, mutates_args=())
    op.register_fake(_allocate)
    return torch.ops.graphopt_rules.call.default


def _with_typed_calls(old: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}  # for a replaced node, its results in their nest
    for node in old.nodes:
        if DECLARED_LAYOUTS in node.meta:
            copies[node] = _add_typed_call(graph, node, copies)
        elif node.target is operator.getitem and not isinstance(copies[node.args[0]], fx.Node):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def _add_typed_call(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, Any]) -> Any:
    tensors: list[fx.Node] = []
    sizes: list[fx.Node] = []

    def slot(operand: fx.Node) -> _Slot:
        is_tensor = isinstance(operand.meta["val"], Tensor)
        operands = tensors if is_tensor else sizes
        operands.append(copies[operand])
        return _Slot(is_tensor, len(operands) - 1)

    arguments = pytree.tree_map_only(fx.Node, slot, (node.args, node.kwargs))
    values = [x for x in pytree.tree_leaves(node.meta["val"]) if x is not None]
    assert callable(node.target)
    call = _Call(node.target, arguments, [(x.dtype, x.device, x.ndim) for x in values])
    name = f"{call.op}{call.arguments} -> {call.results}"
    _calls[name] = call
    layouts = fx.node.map_arg(node.meta[DECLARED_LAYOUTS], copies.__getitem__)
    results = graph.call_function(_typed_call(), (name, tensors, sizes, layouts))
    results.meta["val"] = values
    items = [graph.call_function(operator.getitem, (results, n)) for n in range(len(values))]
    for item, value in zip(items, values, strict=True):
        item.meta["val"] = value
    return pytree.tree_map_only(Tensor, lambda _: items.pop(0), node.meta["val"])
