"""Forward and backward as one FX graph, for a pass to edit. It is never run."""

import operator
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental import symbolic_shapes

from graphopt._errors import Error
from graphopt._fx.arguments import decode_argument, find_op
from graphopt._fx.builder import Builder
from graphopt._fx.graphs import new_symbol
from graphopt._fx.sizes import Json
from graphopt._torch import FakeTensorMode, schema_of


class JointGraph:
    """Each node has its "val" and "phase" in its meta. An input also has its "label" and "role"."""

    def __init__(self, document: Json) -> None:
        self.mode = FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv())
        self.symbols = {s["name"]: new_symbol(s, self.mode) for s in document.get("symbols", [])}
        self._builder = Builder(document, self.symbols, self.mode)
        self.graph, self.faking = self._builder.graph, self._builder.faking
        self.values: dict[str, Tensor] = {}  # by the compiler's names
        self.positions: dict[fx.Node, int] = {}  # among the document's nodes
        self.remade: set[fx.Node] = set()  # those that stand for other values than they did
        self._nodes: dict[str, fx.Node] = {}
        self._count = 0

        forward, backward = document["forward"], document.get("backward", {})
        for entry in forward["inputs"]:
            self._add_input(entry, phase="forward", label=entry["label"], role=entry["role"])
        for entry in document.get("constants", []):
            self._add_input(entry, phase="forward", role="constant")
        for entry in backward.get("tangents", []):
            self._add_input(entry, phase="backward", role="tangent")
        for phase, part in (("forward", forward), ("backward", backward)):
            for entry in part.get("nodes", []):
                self._add_node(entry, phase)
        exits = [*forward["outputs"], *forward.get("mutations", [])]
        self.forward_exit_count = len(exits)
        exits += [*backward.get("gradients", []), *backward.get("mutations", [])]
        self.graph.output(tuple(self._nodes[entry["value"]] for entry in exits))

    def _define(self, entry: Json, node: fx.Node, meta: Json) -> None:
        kind = entry.get("type", {"dtype": "int64", "sizes": [], "strides": []})
        value = self.values[entry["name"]] = self._builder.fake(kind)
        node.meta.update(meta, val=value)
        self._nodes[entry["name"]] = node

    def _add_input(self, entry: Json, **meta: str) -> None:
        self._define(entry, self.graph.placeholder(entry["name"]), meta)

    def _argument(self, given: Any) -> Any:
        if isinstance(given, dict) and "graph" in given:
            return "a subgraph"
        return decode_argument(given, self._nodes.__getitem__, self._builder.sizes.value)

    def _add_node(self, entry: Json, phase: str) -> None:
        position, self._count = self._count, self._count + 1
        results = entry["results"]
        # The compiler marks gradients with aliases, which would only be in a pattern's way.
        if phase == "backward" and entry["op"] == "aten.alias.default":
            self._nodes[results[0]["name"]] = self._argument(entry["args"][0])
            return
        try:
            target: Any = find_op(entry["op"])
            returns = schema_of(target).returns
            is_single = len(results) == 1 and not (
                returns and str(returns[0].type).startswith("List")
            )
        except Error:
            target, is_single = _stand_in(entry["op"]), len(results) == 1
        args = tuple(map(self._argument, entry["args"]))
        kwargs = {name: self._argument(x) for name, x in entry.get("kwargs", {}).items()}
        name = results[0]["name"] if is_single and results[0] else None
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        self.positions[node] = position
        meta = {**self._builder.meta_of(entry), "phase": phase}
        node.meta.update(meta)
        for index, result in enumerate(results):
            if result and is_single:
                self._define(result, node, meta)
            elif result:
                item = self.graph.create_node(
                    "call_function", operator.getitem, (node, index), name=result["name"]
                )
                self._define(result, item, meta)
        if not is_single:
            node.meta["val"] = tuple(result and self.values[result["name"]] for result in results)


def _stand_in(name: str) -> Any:
    """For an op that this process does not have. A pass may rewire its node, but add none."""

    def op(*_args: object, **_kwargs: object) -> None:
        raise Error(f"{name} is not registered in this process")

    op.__name__ = op.__qualname__ = name.replace(".", "_")
    return op
