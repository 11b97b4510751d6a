"""A compiled library in the shape that AOTAutograd's runtime wrappers expect."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphopt._capture.pair import Pair
from graphopt._native import extension
from graphopt._runtime import structure
from graphopt._runtime.structure import Description
from graphopt._torch import (
    Carried,
    clone_preserve_strides,
    descriptors,
    detect_fake_mode,
    fake_carried,
)


def inference_function(
    library: "extension.Library", results: list[Description]
) -> Callable[..., list[Any]]:
    def forward(*inputs: Any) -> list[Any]:
        outputs = library.infer(*inputs)
        return [structure.build(result, outputs) for result in results]

    return forward


def training_modules(
    library: "extension.Library", pair: Pair, results: list[Description]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """A forward and a backward graph, of one call each."""
    saved_inputs = [index for index, port in enumerate(library.inputs) if port.is_saved]
    saved_outputs = [index for index, port in enumerate(library.outputs) if port.is_saved]
    tangent_of = {results[output]["tensor"]: n for n, output in enumerate(pair.tangents.values())}
    tangents_read = [tangent_of[port.of] for port in library.tangents]
    gradient_of = {port.of: index for index, port in enumerate(library.gradients)}
    positions = {n: position for position, n in enumerate(saved_inputs)}
    overwritten = {positions[n] for n in _overwritten_after_forward(pair) if n in positions}

    def forward(*inputs: Any) -> tuple[Any, ...]:
        outputs, saved, rest = library.forward(*inputs)
        return (
            *(structure.build(result, outputs) for result in results),
            *(clone_preserve_strides(x) if n in overwritten else x for n, x in enumerate(saved)),
            Carried(rest),
        )

    count = len(saved_inputs) + len(saved_outputs) + library.held_count

    def backward(*args: Any) -> tuple[Tensor, ...]:
        tangents = [args[count + 1 + n] for n in tangents_read]
        return library.backward(args[:count], args[count].value, tangents)

    values = [
        output.meta["val"] if isinstance(output, fx.Node) else None for output in pair.outputs
    ]
    with detect_fake_mode() or torch.device("meta"):
        saved = [*[torch.empty(0, dtype=torch.uint8)] * count, fake_carried()]
    gradients = [
        (gradient_of[n], pair.gradients[node].meta["val"]) if n in gradient_of else None
        for n, node in enumerate(pair.inputs)
    ]
    return (
        _module(forward, _values(pair.inputs), list(enumerate(values + saved))),
        _module(backward, saved + _values(pair.tangents), gradients),
    )


def _values(nodes: Iterable[fx.Node]) -> list[Any]:
    return [node.meta.get("val") for node in nodes]


def _overwritten_after_forward(pair: Pair) -> set[int]:
    """The inputs that AOTAutograd itself copies a forward output into."""
    roles = pair.output_roles
    written = [r.mutated_input for r in roles if isinstance(r, descriptors.InputMutationAOTOutput)]
    return {index for index, node in enumerate(pair.inputs) if node.meta["desc"] in written}


def _module(
    function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[tuple[int, Any] | None]
) -> fx.GraphModule:
    """Takes the inputs' fake values, and for each output a result's index and its fake value."""
    graph = fx.Graph()

    def typed(node: fx.Node, value: Any) -> fx.Node:
        node.meta["val"] = value
        return node

    placeholders = [typed(graph.placeholder(f"x{n}"), value) for n, value in enumerate(inputs)]
    call = graph.call_function(function, tuple(placeholders))
    graph.output(
        tuple(
            output and typed(graph.call_function(operator.getitem, (call, output[0])), output[1])
            for output in outputs
        )
    )
    return fx.GraphModule({}, graph)
