"""Takes past a library the Python objects that a graph only hands on, such as a DTensor's mesh."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from graphopt._torch import is_opaque, pytree


class Objects:
    """Where such objects stand among a graph's inputs and results. `rest` is the graph without."""

    def __init__(self, module: fx.GraphModule, *, is_joint: bool) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        output = module.graph.output_node()
        objects = {n for n in placeholders if is_opaque(n) and n.users.keys() <= {output}}

        def placed(values: list[Any]) -> dict[int, Any]:
            return {at: value for at, value in enumerate(values) if value in objects}

        inputs = [node for node in placeholders if not node.meta["desc"].is_tangent()]
        results = pytree.tree_leaves(output.args[0])
        # A joint graph ends with an entry for each input.
        self._output_count = count = len(results) - len(inputs) if is_joint else len(results)
        self._inputs = placed(inputs)
        self._outputs = placed(results[:count])
        self._tangents = placed(placeholders[len(inputs) :])
        self._gradients = {at: results[count + at] for at in self._inputs if is_joint}
        dropped = {*self._outputs, *(count + at for at in self._gradients)}
        self.rest = _without(module, objects, dropped) if objects else module

    def rest_of(self, inputs: Sequence[Any]) -> list[Any]:
        return [value for at, value in enumerate(inputs) if at not in self._inputs]

    def around_inference(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        if not self._inputs:
            return function

        def forward(*inputs: Any) -> list[Any]:
            given = {node: inputs[at] for at, node in self._inputs.items()}
            results = function(*self.rest_of(inputs))
            for at, node in self._outputs.items():
                results.insert(at, given[node])
            return results

        return forward

    def restore(self, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
        """Edits the two halves of `rest`. AOTAutograd expects saved objects after saved tensors."""
        objects = list(self._inputs.values())
        end = len(pytree.tree_leaves(forward.graph.output_node().args)) + len(self._outputs)
        saved_tensors = end - self._output_count
        _insert(forward, self._inputs, self._outputs | dict(enumerate(objects, end)))
        tangents = {saved_tensors + len(objects) + at: n for at, n in self._tangents.items()}
        _insert(backward, dict(enumerate(objects, saved_tensors)) | tangents, self._gradients)


def _without(module: fx.GraphModule, inputs: set[fx.Node], results: set[int]) -> fx.GraphModule:
    def remaining(values: Any) -> list[Any]:
        return [value for at, value in enumerate(pytree.tree_leaves(values)) if at not in results]

    graph = fx.Graph()
    copies: dict[fx.Node, Any] = dict.fromkeys(inputs)
    output = graph.output(remaining(graph.graph_copy(module.graph, copies)))
    output.meta["desc"] = remaining(module.graph.output_node().meta["desc"])
    return fx.GraphModule(module, graph)


def _insert(
    module: fx.GraphModule, inputs: Mapping[int, fx.Node], results: Mapping[int, fx.Node | None]
) -> None:
    """Each position is the one that its node ends up at, and they ascend."""
    graph = module.graph
    twins: dict[fx.Node | None, fx.Node | None] = {None: None}
    for at, node in inputs.items():
        with graph.inserting_before(list(graph.nodes)[at]):
            twins[node] = twin = graph.placeholder(node.name)
        twin.meta["val"] = node.meta["val"]
    output = graph.output_node()
    values = pytree.tree_leaves(output.args)
    for at, result in results.items():
        values.insert(at, twins[result])
    output.args = (tuple(values),)
    module.recompile()
