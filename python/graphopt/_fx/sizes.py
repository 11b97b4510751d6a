"""The symbolic sizes of an FX graph that is being built, as values and as nodes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from graphopt._errors import Error
from graphopt._fx.expressions import Evaluator, symbols_in

aten = torch.ops.aten

Json = dict[str, Any]


def value_of(argument: Any) -> Any:
    """The fake values behind a node or a nest of them."""
    return fx.node.map_arg(argument, lambda node: node.meta["val"])


class Sizes:
    def __init__(self, graph: fx.Graph, symbols: dict[str, Any]) -> None:
        self.symbols = symbols
        self.value = Evaluator(symbols.__getitem__)
        # An expression as an argument: a node, or a plain number.
        self.argument = Evaluator(self._node, self._apply)
        self._graph = graph
        self._sources: dict[str, Callable[[], fx.Node]] = {}

    def has(self, symbol: str) -> bool:
        return symbol in self._sources

    def define(self, symbol: str, node: fx.Node) -> None:
        self.symbols.setdefault(symbol, node.meta["val"])
        self._sources[symbol] = lambda: node

    def learn_from(self, inputs: list[tuple[Json, fx.Node]]) -> None:
        """Finds where among the inputs each symbol is, alone or as a*s + b."""
        places = [place for entry, node in inputs for place in self._places(entry, node)]
        for text, read in sorted(places, key=lambda place: not place[0].isidentifier()):
            names = symbols_in(text)
            if len(names) == 1 and (name := names.pop()) not in self._sources:
                self._solve(name, text, read)

    def _places(self, entry: Json, node: fx.Node) -> Iterator[tuple[str, Callable[[], fx.Node]]]:
        def reader(op: Any, *dim: int) -> Callable[[], fx.Node]:
            return lambda: self._apply(op, node, *dim)

        if "int" in entry:
            yield str(entry["int"]), lambda: node
            return
        for key, op in (("sizes", aten.sym_size.int), ("strides", aten.sym_stride.int)):
            for dim, text in enumerate(entry["type"][key]):
                yield str(text), reader(op, dim)
        yield str(entry["type"].get("offset", 0)), reader(aten.sym_storage_offset.default)

    def _solve(self, name: str, text: str, read: Callable[[], fx.Node]) -> None:
        def at(trial: int) -> int:
            return int(Evaluator(lambda _: trial)(text))

        rest, slope = at(0), at(1) - at(0)

        def solved() -> fx.Node:
            node = self._apply(operator.sub, read(), rest) if rest else read()
            return node if slope == 1 else self._apply(operator.floordiv, node, slope)

        if slope != 0 and all(at(trial) == rest + slope * trial for trial in (2, 97)):
            self._sources[name] = solved

    def _node(self, symbol: str) -> fx.Node:
        if symbol not in self._sources:
            raise Error(f"the size {symbol} does not follow from the graph's inputs")
        return self._sources[symbol]()

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        result = function(*value_of(operands))
        if not any(isinstance(operand, fx.Node) for operand in operands):
            return result
        node = self._graph.call_function(function, operands)
        node.meta["val"] = result
        return node
