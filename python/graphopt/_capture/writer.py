"""Writes a pair of FX graphs in the format of docs/format.md."""

import base64
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef

from graphopt._capture.module_calls import OPERANDS, ModuleCall, Operand
from graphopt._capture.origins import Origins
from graphopt._capture.pair import Pair, Phase, branch, is_input_write, is_scalar, reads_integer
from graphopt._capture.spelling import Json, Spelling, unqualified
from graphopt._capture.symbols import Symbols
from graphopt._errors import UnsupportedError
from graphopt._torch import (
    OpOverload,
    compute_required_storage_length,
    cudnn_attention,
    disable_current_modes,
    flash_attention,
    pytree,
    schema_of,
)

_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)
# The integers among their results are their operands' sizes, and are written as those where used.
_GIVE_LENGTHS = (flash_attention, cudnn_attention)
_UNIQUE_ALONG_DIM = (torch.ops.aten.unique_dim.default, torch.ops.aten.unique_consecutive.default)


@dataclass(frozen=True)
class Input:
    """What the graph itself does not say about an input."""

    label: str
    role: str = "argument"
    aliases: int | None = None


@dataclass(frozen=True)
class Written:
    document: Json
    # For each output of the pair: {"tensor": i}, {"number": i} or {"constant": value}, where i
    # counts the document's outputs.
    results: list[Json]
    symbols: dict[str, Any]  # the sympy symbol behind each name


def write(
    pair: Pair,
    inputs: Sequence[Input],
    env: ShapeEnv | None,
    *,
    keep: Sequence[str],
    guarded: bool,
    size_names: Mapping[str, torch.SymInt],
    module_calls: Mapping[str, ModuleCall],
    unbacked: Mapping[Any, int] | None = None,
) -> Written:
    """`guarded` asks for the conditions that tracing assumed, which Dynamo checks for itself."""
    sizes: list[object] = []
    for node in pair.inputs:
        value = node.meta.get("val")
        if isinstance(value, Tensor) and value.layout is torch.strided:
            sizes += [*value.shape, *value.stride(), value.storage_offset()]
        else:
            sizes.append(value)
    origins = Origins(module_calls, has_backward=pair.backward is not None)
    shared = _Shared(pair.module, Symbols(env, sizes, size_names, unbacked), origins)
    return _write_pair(shared, pair, inputs, keep, guarded)


def _write_branch(outer: "_Shared", module: fx.GraphModule) -> Json:
    pair = branch(module)
    inputs = [Input(node.name) for node in pair.inputs]
    shared = _Shared(module, outer.symbols, Origins({}, has_backward=False))
    document = _write_pair(shared, pair, inputs, (), False).document
    return {key: value for key, value in document.items() if key != "guards"}


def _write_pair(
    shared: "_Shared", pair: Pair, inputs: Sequence[Input], keep: Sequence[str], guarded: bool
) -> Written:
    forward, results, names = _write_forward(shared, pair, inputs)
    backward = pair.backward and _write_backward(shared, pair, pair.backward, results, names)
    default_dtype = torch.get_default_dtype()
    document = {
        "format": "graphopt",
        "version": 1,
        "keep": list(keep),
        "default_dtype": None if default_dtype is torch.float32 else unqualified(default_dtype),
        "symbols": shared.symbols.declarations(),
        "guards": shared.symbols.guards(only_late=not guarded),
        "schemas": shared.schemas,
        "tags": shared.tags,
        "constants": list(shared.constants.values()),
        "modules": _write_modules(shared, names),
        "forward": forward,
        "backward": backward,
    }
    return Written(
        {key: value for key, value in document.items() if value}, results, shared.symbols.by_name()
    )


def _write_modules(shared: "_Shared", names: Mapping[fx.Node, Any]) -> list[Json]:
    operands = {
        operand: name
        for node, name in names.items()
        for operand in node.meta.get(OPERANDS, ())
        if isinstance(name, str)
    }

    def tensor(operand: Operand) -> str:
        return f"%{operands[id(operand)]}"

    def is_in_graph(value: object) -> bool:
        return all(id(x) in operands for x in pytree.tree_leaves(value) if isinstance(x, Operand))

    def spelled(values: Mapping[str, Any]) -> Json:
        return {k: shared.argument(v, tensor) for k, v in values.items() if is_in_graph(v)}

    entries = []
    for entry, call in zip(shared.origins.modules, shared.origins.module_calls, strict=True):
        entries.append(entry := dict(entry))
        if call:
            if call.arguments is not None:
                entry |= {"signature": [*call.arguments], "arguments": spelled(call.arguments)}
            extras = spelled(call.attributes), call.has_hooks, call.is_partial
            entry |= {
                k: v for k, v in zip(("attributes", "hooks", "partial"), extras, strict=True) if v
            }
    return entries


def to_text(document: Json) -> str:
    """Puts each node, input and symbol on a line of its own."""
    cases: list[Json] = document.get("cases", [])

    def text(value: Any, indent: str, levels: int) -> str:
        if levels == 0 or not value or not isinstance(value, (dict, list)):
            return json.dumps(value, allow_nan=False)
        if value is cases:
            lines, brackets = [text(case, indent + " ", 3) for case in value], "[]"
        elif isinstance(value, list):
            lines, brackets = [text(item, "", 0) for item in value], "[]"
        else:
            lines = [
                f"{json.dumps(k)}: {text(v, indent + ' ', levels - 1)}" for k, v in value.items()
            ]
            brackets = "{}"
        body = ",\n".join(f"{indent} {line}" for line in lines)
        return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"

    return text(document, "", 3) + "\n"


class _Shared(Spelling):
    """The tables that both graphs refer to."""

    def __init__(self, module: fx.GraphModule, symbols: Symbols, origins: Origins) -> None:
        super().__init__(symbols)
        self.module = module
        self.origins = origins
        self.constants: dict[str, Json] = {}


class _Graph:
    """Writes the nodes of one phase."""

    def __init__(self, shared: _Shared, origin: Callable[[fx.Node], Json]) -> None:
        self.nodes: list[Json] = []
        # A name; for a node with several results, a nest of names and Nones.
        self.names: dict[fx.Node, Any] = {}
        self._shared = shared
        self._origin = origin

    def define(self, node: fx.Node, name: str, is_tangent: bool = False) -> Json:
        self.names[node] = name
        value = node.meta.get("val")
        is_lazy = isinstance(value, Tensor) and (value.is_conj() or value.is_neg())
        if is_lazy and not is_tangent:  # A tangent is copied if it is not plain.
            raise UnsupportedError(f"'{name}' is a lazily conjugated or negated view")
        return {"name": name, "type": self._shared.type_of(value)}

    def add_all(self, phase: Phase) -> None:
        for node in phase.nodes:
            try:
                self._add(node)
            except UnsupportedError as error:
                source = self._origin(node).get("source")
                where = f"{node.target} at {source}" if source else str(node.target)
                raise UnsupportedError(f"{error} (in {where})") from None

    def add_number(self, value: object) -> str:
        dtype = "float64" if isinstance(value, (float, torch.SymFloat)) else "int64"
        name = self._shared.fresh_name("number")
        self.nodes.append(
            {
                "op": "aten.scalar_tensor.default",
                "args": [self._argument(value)],
                "kwargs": {"dtype": {"dtype": dtype}},
                "results": [{"name": name, "type": {"dtype": dtype, "sizes": [], "strides": []}}],
            }
        )
        return name

    def mutations(self, phase: Phase, inputs: Mapping[fx.Node, str]) -> Json:
        writes = (*phase.earlier_writes, *phase.mutations.items())
        entries = [{"input": inputs[x], "value": self.names[y]} for x, y in writes]
        return {"mutations": entries} if entries else {}

    def _add(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            if not isinstance(
                operator.attrgetter(str(node.target))(self._shared.module), fx.GraphModule
            ):
                self._add_constant(node)
        elif node.target in _CONTROL_FLOW:
            self._add_control_flow(node)
        elif node.target is operator.getitem:
            self.names[node] = self.names[node.all_input_nodes[0]][node.args[1]]
        elif is_input_write(node):
            self.names[node] = self.names[node.all_input_nodes[-1]]
        else:
            entry: Json = {"op": self._shared.op_name(node.target)}
            entry["args"] = self._argument(node.args)
            if node.kwargs:
                entry["kwargs"] = {key: self._argument(item) for key, item in node.kwargs.items()}
            value = node.meta.get("val")
            if symbol := self._shared.symbols.learn(value):
                entry["binds"] = symbol
                self._correct_late_size(node)
            if not reads_integer(node):
                self.nodes.append({**entry, "results": self._results(node), **self._origin(node)})
            elif symbol:
                self.nodes.append({**entry, "results": [], **self._origin(node)})
            elif not self._shared.symbols.is_late(node.meta["val"]):
                raise UnsupportedError("a number in a tensor is assumed to equal another size")

    def _correct_late_size(self, node: fx.Node) -> None:
        """Two of the fake kernels for sizes from the data are wrong."""
        operand, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
        if node.target is torch.ops.aten.masked_select.default:  # The mask may be the larger.
            self._shared.symbols.lift_bound(result.shape[0], operand.numel())
        elif node.target in _UNIQUE_ALONG_DIM and result[0].ndim > max(operand.ndim, 1):
            raise UnsupportedError("PyTorch traces a wrong shape for dim=-1; count from the front")

    def _add_control_flow(self, node: fx.Node) -> None:
        def operand(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [operand(item) for item in value]
            if not isinstance(value, fx.Node):
                return f"%{self.add_number(value)}"
            if is_scalar(value):
                return f"%{self.add_number(value.meta['val'])}"
            if value in self.names:
                return self._argument(value)
            module = operator.attrgetter(str(value.target))(self._shared.module)
            return {"graph": _write_branch(self._shared, module)}

        entry = {"op": f"higher_order.{node.target}", "args": operand(node.args)}
        self.nodes.append({**entry, "results": self._results(node), **self._origin(node)})

    def _results(self, node: fx.Node) -> list[Json | None]:
        value = node.meta.get("val")
        if value is None:
            # An op that returns an optional tensor has a result even when that is None.
            op = node.target
            self.names[node] = None
            return [None] if isinstance(op, OpOverload) and schema_of(op).returns else []
        hints = {user.args[1]: user.name for user in node.users if user.target is operator.getitem}
        results: list[Json | None] = []

        def name(leaf: object) -> str | None:
            if leaf is None or (node.target in _GIVE_LENGTHS and not isinstance(leaf, Tensor)):
                results.append(None)
                return None
            index = len(results)
            hint = node.name if leaf is value else hints.get(index, f"{node.name}_{index}")
            fresh = self._shared.fresh_name(hint)
            results.append({"name": fresh, "type": self._shared.type_of(leaf)})
            return fresh

        self.names[node] = pytree.tree_map(name, value)
        return results

    def _add_constant(self, node: fx.Node) -> None:
        target = str(node.target)
        tensor = operator.attrgetter(target)(self._shared.module)
        kind = self._shared.type_of(tensor)
        # A constant is dense, so any other tensor is written as a view, from the start of a storage
        # that has only its own elements.
        kind.pop("offset", None)
        if target not in self._shared.constants:
            with disable_current_modes():
                storage = _own_elements(tensor)
                data = bytes(storage.view(torch.uint8).numpy())
            self._shared.constants[target] = {
                "name": self._shared.fresh_name("constant"),
                "type": kind if tensor.is_contiguous() else kind | _vector(len(storage)),
                "data": base64.b64encode(data).decode(),
            }
        name = self._shared.constants[target]["name"]
        if not tensor.is_contiguous():
            view = [f"%{name}", kind["sizes"], kind["strides"], 0]
            name = self._shared.fresh_name(f"{name}_view")
            results = [{"name": name, "type": kind}]
            self.nodes.append({"op": "aten.as_strided.default", "args": view, "results": results})
        self.names[node] = name

    def _argument(self, value: object) -> Any:
        def spell(node: fx.Node) -> Any:
            if is_scalar(node):
                return self._argument(node.meta["val"])
            return pytree.tree_map_only(str, lambda name: f"%{name}", self.names[node])

        return self._shared.argument(value, spell)


def _vector(length: int) -> Json:
    return {"sizes": [length], "strides": [1]}


def _own_elements(tensor: Tensor) -> Tensor:
    """From its first element to its last, with zeros in the gaps that its strides leave."""
    sizes, strides = tensor.shape, tensor.stride()
    extent = compute_required_storage_length(sizes, strides, 0)
    storage = torch.zeros(extent, dtype=tensor.dtype, device="cpu")
    unexpanded = tuple(slice(None if stride else 1) for stride in strides)
    storage.as_strided(sizes, strides)[unexpanded].copy_(tensor.detach()[unexpanded])
    return storage


def _storage(node: fx.Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())


def _write_input(shared: _Shared, graph: _Graph, node: fx.Node, about: Input) -> Json:
    name = shared.fresh_name(about.label)
    value = node.meta.get("val")
    if isinstance(value, (int, torch.SymInt)):
        entry = {"name": name, "int": shared.symbols.integer(value)}
    else:
        entry = graph.define(node, name)
    return {**entry, "label": about.label, "role": about.role}


def _write_forward(
    shared: _Shared, pair: Pair, inputs: Sequence[Input]
) -> tuple[Json, list[Json], dict[fx.Node, Any]]:
    graph = _Graph(shared, shared.origins.of_forward)
    entries: list[Json] = []
    for node, about in zip(pair.inputs, inputs, strict=True):
        entries.append(_write_input(shared, graph, node, about))
        if about.aliases is not None:
            entries[-1]["aliases"] = entries[about.aliases]["name"]
    graph.add_all(pair.forward)

    # After functionalization, a view of a mutated input is a view of that input's new value.
    tensors = [node for node in pair.inputs if node in graph.names]
    owners = {_storage(node): node for node in reversed(tensors)}
    owners = {_storage(value): node for node, value in pair.forward.mutations.items()} | owners

    outputs: list[Json] = []
    results: list[Json] = []
    for output in pair.outputs:
        if not isinstance(output, fx.Node):
            results.append({"constant": output})
        elif is_scalar(output):
            if isinstance(output.meta["val"], (bool, torch.SymBool)):
                raise UnsupportedError("an output is a condition on symbolic sizes")
            results.append({"number": len(outputs)})
            outputs.append({"value": graph.add_number(output.meta["val"])})
        elif graph.names[output] is None:
            results.append({"constant": None})
        else:
            results.append({"tensor": len(outputs)})
            outputs.append({"value": graph.names[output]})
            if owner := output if output in tensors else owners.get(_storage(output)):
                outputs[-1]["aliases"] = graph.names[owner]

    forward = {"inputs": entries, "nodes": graph.nodes, "outputs": outputs}
    forward |= graph.mutations(pair.forward, graph.names)
    if pair.backward:
        forward["saved"] = [graph.names[node] for node in pair.saved if graph.names[node]]
    return forward, results, graph.names


def _write_backward(
    shared: _Shared, pair: Pair, phase: Phase, results: list[Json], forward: dict[fx.Node, Any]
) -> Json:
    graph = _Graph(shared, shared.origins.of_backward)
    graph.names = dict.fromkeys(pair.saved)
    saved = [graph.define(node, forward[node]) for node in pair.saved if forward[node]]
    for node, output in pair.tangents.items():
        shared.symbols.equate(node.meta["val"], pair.outputs[output].meta["val"])
    tangents = [
        graph.define(node, shared.fresh_name("tangent"), is_tangent=True)
        | {"output": results[output]["tensor"]}
        for node, output in pair.tangents.items()
    ]
    graph.add_all(phase)
    gradients = [
        {"input": forward[x], "value": graph.names[dx]}
        for x, dx in pair.gradients.items()
        if graph.names[dx]
    ]
    backward = {"saved": saved, "tangents": tangents, "nodes": graph.nodes, "gradients": gradients}
    return backward | graph.mutations(phase, forward)
