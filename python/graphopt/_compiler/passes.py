"""Shows the joint graph to a Python function as FX, and tells the compiler what that changed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from graphopt._capture.spelling import CallWriter
from graphopt._errors import Error
from graphopt._fx.joint import JointGraph
from graphopt._fx.sizes import Json, value_of
from graphopt._torch import OpOverload, TorchDispatchMode, pytree, schema_of

Pass = Callable[[fx.Graph], int | None]


def named_passes(passes: Sequence[Pass]) -> dict[str, Pass]:
    named: dict[str, Pass] = {}
    for function in passes:
        if not callable(function):
            raise TypeError(f"a pass is a function of a torch.fx.Graph, not {function!r}")
        inner = getattr(function, "func", function)  # of a functools.partial
        stem = name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        while name in named:
            name = f"{stem}_{len(named) + 1}" if name == stem else f"{name}_"
        named[name] = function
    return named


def run_pass(name: str, function: Pass, document: Json) -> Json:
    joint = JointGraph(document)
    before = {node: (node.target, node.args, node.kwargs) for node in joint.graph.nodes}
    hits = function(joint.graph)
    if hits is not None and not isinstance(hits, int):
        raise Error(f"pass '{name}' must edit its graph in place, and return a count or None")
    try:
        edits = _Edits(joint, before).describe()
    except Error as error:
        raise type(error)(f"pass '{name}': {error}") from error.__cause__
    is_changed = edits["added"] or edits["rewired"] or any(edits["exits"])
    return {**edits, "hits": int(bool(is_changed)) if hits is None else hits}


class _Calls(TorchDispatchMode):
    """The ops that a new node comes to, whichever function of PyTorch's it calls."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[OpOverload, Any, Any, Any]] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
            self.calls.append((func, args, kwargs or {}, result))
        return result


def _operands(args: Any, kwargs: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg((args, kwargs), found.append)
    return found


def _without_operands(args: Any, kwargs: Any) -> str:
    return repr(fx.node.map_arg((args, kwargs), lambda node: str(type(node.meta.get("val")))))


class _Edits:
    def __init__(self, joint: JointGraph, before: dict[fx.Node, Any]) -> None:
        self._joint, self._before = joint, before
        self._writer = CallWriter(joint.mode.shape_env, joint.symbols, joint.values)
        self._added: list[Json] = []
        self._rewired: list[Json] = []

    def describe(self) -> Json:
        nodes = [*self._joint.graph.nodes]
        self._joint.graph.lint()
        output = self._joint.graph.output_node()
        in_forward = self._needed_by_forward(nodes)
        for node in nodes:
            if node is not output and not self._rewire(node):
                self._add(node, "forward" if node in in_forward else "backward")
        old, new = _operands(*self._before[output][1:]), _operands(output.args, output.kwargs)
        if len(old) != len(new):
            raise Error(f"the graph has {len(old)} results, and the pass leaves {len(new)}")
        return {
            "added": self._added,
            "rewired": self._rewired,
            "exits": self._changed_names(old, new),
            "schemas": self._writer.schemas,
        }

    def _needed_by_forward(self, nodes: list[fx.Node]) -> set[fx.Node]:
        exits = _operands(nodes[-1].args, {})[: self._joint.forward_exit_count]
        needed = {*exits, *(node for node in nodes if node.meta.get("phase") == "forward")}
        for node in reversed(nodes):
            if node in needed and node.op != "output":
                needed.update(node.all_input_nodes)
        return needed

    def _changed_names(self, old: list[fx.Node], new: list[fx.Node]) -> list[str | None]:
        return [
            None if a is b and b not in self._joint.remade else self._writer.name(value_of(b))
            for a, b in zip(old, new, strict=True)
        ]

    def _rewire(self, node: fx.Node) -> bool:
        """False unless the node is the graph's own, and differs at most in its tensors."""
        if node not in self._before:
            return False
        target, args, kwargs = self._before[node]
        old, new = _operands(args, kwargs), _operands(node.args, node.kwargs)
        is_same = node.target is target and (
            (node.args is args and node.kwargs is kwargs)
            or _without_operands(node.args, node.kwargs) == _without_operands(args, kwargs)
        )
        if target is operator.getitem:
            return is_same and old == new and new[0] not in self._joint.remade
        if is_same and any(names := self._changed_names(old, new)):
            self._rewired.append({"node": self._joint.positions[node], "operands": names})
        return is_same

    def _add(self, node: fx.Node, phase: str) -> None:
        if node.op not in ("call_function", "call_method"):
            raise Error(f"{node.name} is a {node.op}, but a pass may add only calls")
        args, kwargs = value_of(node.args), value_of(node.kwargs)
        function: Any = node.target
        if node.op == "call_method":
            function, args = getattr(args[0], function), args[1:]
        try:
            with self._joint.faking(), _Calls() as traced:
                node.meta["val"] = function(*args, **kwargs)
        except Exception as error:
            raise Error(f"its new node {node.name} ({node.target}) fails: {error}") from error
        self._joint.remade.add(node)
        neighbours = (node, *node.all_input_nodes, *node.users)
        beside = next(
            (self._joint.positions[n] for n in neighbours if n in self._joint.positions), None
        )
        for op, *call in traced.calls:
            if schema_of(op).is_mutable:
                raise Error(f"{op} writes to a tensor, but the graph is functional")
            self._added.append({**self._writer.write(op, *call), "phase": phase, "beside": beside})
