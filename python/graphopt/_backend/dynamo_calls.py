"""Records the calls of modules that Dynamo inlines, of which its graph keeps only the paths."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, fx, nn

from graphopt._capture.module_calls import ROOT, ModuleCall, Operand, describe_call, is_plain
from graphopt._torch import (
    UNKNOWN,
    AttrSource,
    GuardBuilder,
    LocalSource,
    Source,
    TracingContext,
    assigned_attributes,
    current_translator,
    install_guard,
    observe_dynamo,
    tracked_value,
)

_SEEN = "graphopt_module_calls"  # an attribute of Dynamo's OutputGraph


@dataclasses.dataclass
class _Seen:
    module: nn.Module
    source: Source
    trackers: dict[str, Any] | None = None  # the arguments of `forward`, as Dynamo has them
    last_node: fx.Node | None = None  # before the call
    assigned: dict[str, Any] = dataclasses.field(default_factory=dict)  # attributes, by then


def _seen_by(translator: Any) -> dict[str, _Seen]:
    seen: dict[str, _Seen] = vars(translator.output).setdefault(_SEEN, {})
    return seen


def _note_call(translator: Any, source: Source, module: nn.Module) -> None:
    seen = _Seen(module, source, assigned=assigned_attributes(translator, module))
    _seen_by(translator)[next(reversed(translator.nn_module_stack))] = seen


def _note_frame(translator: Any, is_root: bool) -> None:
    code, calls = translator.f_code, _seen_by(translator)
    if is_root:
        # After a graph break, the rest of `forward` is a function with other parameters.
        resumes = code.co_name.startswith("torch_dynamo_resume_in_forward")
        name = "self" if resumes else next(iter(code.co_varnames), "")
        module = translator.f_locals.get(name)
        if isinstance(module, nn.Module) and (
            resumes or code is getattr(type(module).forward, "__code__", None)
        ):
            calls[ROOT] = _Seen(module, LocalSource(name, is_input=True))
    seen = calls.get(next(reversed(translator.nn_module_stack), ROOT))
    if seen is None or seen.trackers is not None:
        return
    if code is getattr(inspect.unwrap(type(seen.module).forward), "__code__", None):
        parameters = [*inspect.signature(type(seen.module).forward).parameters.values()][1:]
        seen.trackers = {
            "**" if p.kind is p.VAR_KEYWORD else p.name: translator.symbolic_locals.get(p.name)
            for p in parameters
        }
        seen.last_node = next(iter(reversed(translator.output.graph.nodes)), None)


observe_dynamo(_note_call, _note_frame)


class DynamoCalls:
    """The calls in the frame that Dynamo is compiling, by their keys in a node's module stack."""

    def __init__(self, module: fx.GraphModule) -> None:
        translator = current_translator() if TracingContext.try_get() else None
        self._seen = _seen_by(translator) if translator else {}
        self._graphs = {x.graph: x for x in module.modules() if isinstance(x, fx.GraphModule)}
        self._by_name = {node.name: node for node in module.graph.nodes}
        self._whole = translator.output.graph if translator else module.graph
        self._marks: list[tuple[Operand, fx.Node, fx.Node | None]] = []
        # DistributedDataParallel cuts Dynamo's graph into parts, which keep the nodes' names.
        elsewhere = [
            node
            for node in self._whole.nodes
            if node.op.startswith("call") and node.name not in self._by_name
        ]
        cut = {key for node in elsewhere for key in node.meta.get("nn_module_stack", ())}
        if translator and (elsewhere or translator.output.compile_subgraph_reason.graph_break):
            cut.add(ROOT)
        self.calls: dict[str, ModuleCall] = {}
        for key, seen in self._seen.items():
            call = self.calls[key] = describe_call(seen.module)
            attributes = call.attributes | seen.assigned
            call.attributes = {name: x for name, x in attributes.items() if is_plain(x)}
            call.arguments = self._arguments(seen)
            call.is_partial = key in cut or (key == ROOT and seen.trackers is None)
            call.has_hooks &= key != ROOT  # Those run outside the graph.

    def _arguments(self, seen: _Seen) -> dict[str, Any] | None:
        if seen.trackers is None:
            return None
        given = {name: tracked_value(tracker) for name, tracker in seen.trackers.items()}
        if isinstance(keywords := given.pop("**", None), dict):
            given |= keywords

        def is_known(value: Any) -> bool:
            if isinstance(value, list):
                return all(map(is_known, value))
            return isinstance(value, fx.Node) or (value is not UNKNOWN and is_plain(value))

        def recorded(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(recorded, value)]
            if not isinstance(value, fx.Node):
                return value
            self._marks.append((Operand(), value, seen.last_node))
            return self._marks[-1][0]

        return {name: recorded(value) for name, value in given.items() if is_known(value)}

    def _in_module(self, node: fx.Node | None) -> fx.Node | None:
        if node is not None and node.graph is self._whole:
            return self._by_name.get(node.name)
        return node if node is not None and node.graph in self._graphs else None

    @contextlib.contextmanager
    def marking_operands(self) -> Iterator[None]:
        """While the module is traced, each operand marks its node just before its call."""
        added = []
        for operand, given, last_node in self._marks:
            if not (node := self._in_module(given)):
                continue
            graph, place = node.graph, self._in_module(last_node)
            if place is None or place.graph is not graph or place.op == "placeholder":
                place = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
            with graph.inserting_after(max(place, node)):
                added.append(graph.call_function(_marker(operand), (node,)))
        changed = [self._graphs[graph] for graph in {node.graph for node in added}]
        try:
            for module in changed:
                module.recompile()
            yield
        finally:
            for node in added:
                node.graph.erase_node(node)
            for module in changed:
                module.recompile()

    def guard_attributes(self, names: Collection[str]) -> None:
        """Dynamo guards only those that the model's own code reads."""
        for key, seen in self._seen.items():
            for name in self.calls[key].attributes.keys() & names:
                is_list = isinstance(self.calls[key].attributes[name], (tuple, list))
                check = GuardBuilder.EQUALS_MATCH if is_list else GuardBuilder.CONSTANT_MATCH
                install_guard(AttrSource(seen.source, name).make_guard(check))


def _marker(operand: Operand) -> Any:
    def mark_operand(tensor: Tensor) -> None:
        operand.mark(tensor)

    return mark_operand
