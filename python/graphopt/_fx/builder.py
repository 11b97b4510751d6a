"""Builds an FX graph from the nodes of the graph format, with its types as fake tensors."""

import base64
import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental import symbolic_shapes

from graphopt._declarations import check_declarations
from graphopt._fx.arguments import decode_argument, find_op
from graphopt._fx.expressions import symbols_in
from graphopt._fx.sizes import Json, Sizes, value_of
from graphopt._native import extension
from graphopt._torch import (
    FakeTensorMode,
    OpOverload,
    auto_functionalized,
    can_auto_functionalize,
    estimate,
    pytree,
    rename,
    schema_of,
    unset_fake_temporarily,
)

aten = torch.ops.aten

# In the meta of a custom op's node if only a rule file knows its types: the sizes and then the
# strides of each result, as arguments.
DECLARED_LAYOUTS = "declared_layouts"

_UNMARKED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor)


def _is_view(op: OpOverload) -> bool:
    return op.is_view or op in _UNMARKED_VIEWS


class Builder:
    def __init__(self, document: Json, symbols: dict[str, Any], mode: FakeTensorMode) -> None:
        check_declarations(document.get("schemas", {}))
        self.graph = fx.Graph()
        self.sizes = Sizes(self.graph, symbols)
        self._document = document
        self._mode = mode
        self._root = nn.Module()
        self._nodes: dict[str, fx.Node] = {}
        self._bases: dict[fx.Node, fx.Node] = {}  # of the views
        self._constants = {entry["name"]: entry for entry in document.get("constants", [])}
        self._origin: Json = {}

    def fake(self, kind: Json, base: Tensor | None = None) -> Tensor:
        sizes, strides = ([*map(self.sizes.value, kind[key])] for key in ("sizes", "strides"))
        offset = self.sizes.value(kind.get("offset", 0))
        with self.faking():
            if base is None:
                dtype, device = getattr(torch, kind["dtype"]), kind.get("device", "cpu")
                if device != "cpu":
                    extension.allow_fake_cuda_tensors()
                base = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
                if "offset" not in kind:
                    return base
                span = 1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
                base = base.new_empty(offset + span)
            return base.as_strided(sizes, strides, offset)

    def placeholder(self, name: str, value: Any, shown_as: str | None = None) -> fx.Node:
        node = self._nodes[name] = self.graph.placeholder(shown_as or name)
        node.target = node.name
        node.meta["val"] = value
        return node

    def add_inputs(self, values: Sequence[Any] | None = None, weights: Json | None = None) -> None:
        """Inputs that have a value in `weights` become the module's own."""
        entries, weights = self._document["forward"]["inputs"], weights or {}
        inputs = []
        for index, entry in enumerate(entries):
            if entry.get("label") not in weights:
                value = self._input_value(entry) if values is None else values[index]
                inputs.append((entry, self.placeholder(entry["name"], value)))
        for entry in entries:
            if entry.get("label") in weights:
                self._add_attribute(entry, weights[entry["label"]])
        self.sizes.learn_from(inputs)

    def add_nodes(self, entries: Sequence[Json], guards: Sequence[str] = ()) -> None:
        """Each guard is checked as soon as its symbols are known."""
        pending = self._check_known(guards)
        for entry in entries:
            self._origin = self.meta_of(entry)
            self._add(entry)
            if entry["op"] == "graphopt.bind_size.default":
                pending = self._check_known(pending)
        self._origin = {}

    def node(self, name: str) -> fx.Node:
        if name not in self._nodes:
            entry = self._constants[name]
            with unset_fake_temporarily():
                storage = torch.tensor([*base64.b64decode(entry["data"])], dtype=torch.uint8)
                self._add_attribute(entry, storage.view(getattr(torch, entry["type"]["dtype"])))
        return self._nodes[name]

    def result(self, name: str) -> fx.Node:
        """A value that leaves the graph. The caller must not be able to change a constant."""
        node = self.node(name)
        is_constant = self._base(node).op == "get_attr" and self._base(node).name in self._constants
        return self._copy(node) if is_constant else node

    def add_mutations(self, entries: Sequence[Json]) -> None:
        entries = [*{entry["input"]: entry for entry in entries}.values()]  # the last of each
        # They take effect at once, so none may read an input that another has written.
        values = [self.node(entry["value"]) for entry in entries]
        values = [x if self._base(x).op == "call_function" else self._copy(x) for x in values]
        for entry, value in zip(entries, values, strict=True):
            target = self.node(entry["input"])
            self._call(aten.copy_.default, (target, value), {}, value_of(target))

    def finish(self, results: Sequence[Any]) -> fx.GraphModule:
        self.graph.output(tuple(results))
        with unset_fake_temporarily():
            return fx.GraphModule(self._root, self.graph)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        assert self._mode.shape_env is not None
        with self._mode, self._mode.shape_env.suppress_guards(), torch.no_grad():
            yield

    def _input_value(self, entry: Json) -> Any:
        return self.sizes.value(entry["int"]) if "int" in entry else self.fake(entry["type"])

    def _base(self, node: fx.Node) -> fx.Node:
        return self._bases.get(node, node)

    def _add_attribute(self, entry: Json, storage: Tensor) -> None:
        """`storage` is flat for a constant, and has the sizes for a weight."""
        name, kind = entry["name"], entry["type"]
        with unset_fake_temporarily():
            if "data" in entry:
                storage = storage.as_strided(kind["sizes"], kind["strides"])
            device = kind.get("device", "cpu")
            tensor = storage.new_empty_strided(kind["sizes"], kind["strides"], device=device)
            tensor.copy_(storage)
            target = name if not hasattr(fx.GraphModule, name) else f"{name}_"
            if entry.get("role") == "parameter":
                self._root.register_parameter(target, nn.Parameter(tensor, requires_grad=False))
            else:
                self._root.register_buffer(target, tensor)
        node = self._nodes[name] = self.graph.create_node("get_attr", target, name=name)
        node.meta["val"] = self.fake(kind)

    def _check_known(self, guards: Sequence[str]) -> list[str]:
        known = [guard for guard in guards if all(map(self.sizes.has, symbols_in(guard)))]
        for guard in known:
            holds = self.sizes.argument(guard)
            self._call(aten._assert_scalar.default, (holds, f"the graph needs {guard}"), {}, None)
            symbolic_shapes.expect_true(value_of(holds))
        return [guard for guard in guards if guard not in known]

    def meta_of(self, entry: Json) -> Json:
        stack: dict[str, tuple[str, str]] = {}
        index = entry.get("module")
        while index is not None:
            module = self._document["modules"][index]
            stack = {f"{module['path']}@{index}": (module["path"], module["class"])} | stack
            index = module.get("parent")
        meta: Json = {"nn_module_stack": stack} if stack else {}
        if source := entry.get("source"):
            file, _, line = source.rpartition(":")
            meta["stack_trace"] = f'  File "{file}", line {line}, in forward\n'
        return meta | ({"seq_nr": entry["seq"]} if "seq" in entry else {})

    def _call(self, op: Any, args: Sequence[Any], kwargs: Json, value: Any) -> fx.Node:
        node = self.graph.call_function(op, tuple(args), kwargs)
        node.meta.update(self._origin, val=value)
        return node

    def _copy(self, node: fx.Node) -> fx.Node:
        with self.faking():
            value = value_of(node).clone()
        return self._call(aten.clone.default, (node,), {}, value)

    def argument(self, given: Any) -> Any:
        return decode_argument(given, self.node, self.sizes.argument)

    def _add(self, entry: Json) -> None:
        if entry["op"] == "graphopt.bind_size.default":
            return self._bind_size(*entry["args"][:2])
        if entry["op"].startswith("higher_order."):
            return self._add_control_flow(entry)
        op = find_op(entry["op"])
        args = self.argument(entry["args"])
        kwargs = {key: self.argument(item) for key, item in entry.get("kwargs", {}).items()}
        base = value_of(args[0]) if _is_view(op) else None
        values = [result and self.fake(result["type"], base) for result in entry["results"]]
        is_custom = op.namespace not in ("aten", "prims")
        own = self._own_results(op, args, kwargs) if is_custom else values
        kinds = [result["type"] for result in entry["results"] if result and own is None]
        layouts = [self.sizes.argument(x) for k in kinds for x in (*k["sizes"], *k["strides"])]
        add = self._add_writer if entry.get("functional") else self._add_call
        call, nodes = add(op, args, kwargs, values)
        if own is None:
            call.meta[DECLARED_LAYOUTS] = layouts
        if is_custom:
            written = len(pytree.tree_leaves(_written(op, args, kwargs)))
            for index, node in enumerate(nodes[: len(nodes) - written]):
                nodes[index] = node and self._conformed(node, own[index] if own else None)
        for result, node in zip(entry["results"], nodes, strict=True):
            if result:
                rename(node, result["name"])
                self._nodes[result["name"]] = node
                if base is not None:
                    self._bases[node] = self._base(args[0])
        return None

    def _unpacked(self, node: fx.Node) -> list[Any]:
        """The leaves of a node's nested results."""
        value = node.meta["val"]
        if not isinstance(value, (tuple, list)):
            return [node]
        items = [
            None if item is None else self._call(operator.getitem, (node, index), {}, item)
            for index, item in enumerate(value)
        ]
        return [
            leaf for item in items for leaf in ([None] if item is None else self._unpacked(item))
        ]

    def _add_call(self, op: OpOverload, args: list[Any], kwargs: Json, values: list[Any]) -> Any:
        node = self._call(op, args, kwargs, _nested_as_returns(op, values))
        return node, self._unpacked(node) if schema_of(op).returns else []

    def _own_results(self, op: OpOverload, args: list[Any], kwargs: Json) -> list[Any] | None:
        """What a custom op's fake kernel gives, if it has one."""
        try:
            with self.faking():
                return pytree.tree_leaves(op(*value_of(args), **value_of(kwargs)))
        except (RuntimeError, NotImplementedError):
            return None

    def _conformed(self, node: fx.Node, own: Tensor | None) -> fx.Node:
        """A custom op's result with the strides that the graph relies on."""
        wanted = value_of(node)
        is_same = symbolic_shapes.sym_eq
        if own is not None and symbolic_shapes.statically_known_true(
            is_same(own.stride(), wanted.stride())
        ):
            return node
        with self.faking():
            order = sorted(range(wanted.ndim), key=lambda dim: -estimate(wanted.stride(dim)))
            permuted = wanted.permute(order)
        if own is not None:
            node.meta["val"] = own
        if order == sorted(order):
            return self._call(aten.contiguous.default, (node,), {}, wanted)
        node = self._call(aten.permute.default, (node, order), {}, permuted)
        node = self._call(aten.contiguous.default, (node,), {}, permuted)
        return self._call(
            aten.permute.default, (node, [*map(order.index, sorted(order))]), {}, wanted
        )

    def _add_writer(self, op: OpOverload, args: list[Any], kwargs: Json, values: list[Any]) -> Any:
        """The results are the op's own, and then the new values of what it writes."""
        given, written = _by_name(op, args, kwargs), _written(op, args, kwargs)
        count = len(values) - len(pytree.tree_leaves(written))
        if can_auto_functionalize(op):
            remaining = iter(values[count:])
            names = [p.name for p in schema_of(op).arguments if p.is_write]
            new = fx.node.map_arg([given[name] for name in names], lambda _: next(remaining))
            node = self._call(
                auto_functionalized, (op,), given, (*(values[:count] or [None]), *new)
            )
            leaves = self._unpacked(node)
            return node, [*leaves[:count], *filter(None, leaves[max(count, 1) :])]
        copies = fx.node.map_arg(written, self._copy)
        news = pytree.tree_leaves(copies)
        own_values, new_values = iter(values[:count]), iter(value_of(news))
        returns = schema_of(op).returns
        returned = [next(new_values if r.alias_info else own_values) for r in returns]
        given |= copies
        positional = [given.pop(p.name) for p in schema_of(op).arguments if not p.kwarg_only]
        node = self._call(op, positional, given, _nested_as_returns(op, returned))
        leaves = self._unpacked(node)
        return node, [
            *(x for x, r in zip(leaves, returns, strict=False) if not r.alias_info),
            *news,
        ]

    def _bind_size(self, tensor: str, size: Json) -> None:
        name, env = size["int"], self._mode.shape_env
        assert env is not None
        if name not in self.sizes.symbols:
            declared = next(s for s in self._document["symbols"] if s["name"] == name)
            with env.ignore_fresh_unbacked_symbols():
                self.sizes.symbols[name] = env.create_unbacked_symint()
            bounds = declared.get("min"), declared.get("max")
            symbolic_shapes.constrain_range(self.sizes.symbols[name], min=bounds[0], max=bounds[1])
        value = self.sizes.symbols[name]
        node = self._call(aten._local_scalar_dense.default, (self.argument(tensor),), {}, value)
        node.meta["unbacked_bindings"] = {value.node.expr: ()}
        self.sizes.define(name, node)

    def _add_control_flow(self, entry: Json) -> None:
        op = getattr(torch.ops.higher_order, entry["op"].split(".")[1])
        operands = [self.argument(arg) for arg in entry["args"] if isinstance(arg, list)]
        # A branch gets the sizes that it may need as further operands.
        symbols = [name for name in self.sizes.symbols if self.sizes.has(name)]
        operands[-1] += map(self.sizes.argument, symbols)
        remaining = iter(operands)
        args: list[Any] = [
            self._add_branch(arg["graph"], symbols) if isinstance(arg, dict)
            else tuple(next(remaining)) if isinstance(arg, list)
            else self.argument(arg)
            for arg in entry["args"]
        ]  # fmt: skip
        if op is torch.ops.higher_order.while_loop:  # Its condition is a lone tensor.
            condition = getattr(self._root, args[0].target)
            output = condition.graph.output_node()
            output.args = output.args[0]
            condition.recompile()
        values = tuple(self.fake(result["type"]) for result in entry["results"])
        leaves = self._unpacked(self._call(op, args, {}, values))
        for result, leaf in zip(entry["results"], leaves, strict=True):
            self._nodes[result["name"]] = self._conformed(leaf, None)

    def _add_branch(self, document: Json, symbols: list[str]) -> fx.Node:
        outer = {name: self.sizes.symbols[name] for name in symbols}
        inner = Builder(document, outer, self._mode)
        for entry in document["forward"]["inputs"]:
            kind = entry.get("type", {"dtype": "int64", "sizes": [], "strides": []})
            inner.placeholder(entry["name"], inner.fake(kind))
        for name in symbols:
            inner.sizes.define(name, inner.placeholder(f"size {name}", outer[name], name))
        inner.add_nodes(document["forward"]["nodes"])
        results = [inner.node(output["value"]) for output in document["forward"]["outputs"]]
        target = f"branch_{len([*self._root.children()])}"
        self._root.add_module(target, inner.finish([*map(inner._own_contiguous, results)]))
        return self.graph.create_node("get_attr", target)

    def _own_contiguous(self, node: fx.Node) -> fx.Node:
        """A branch's results may not alias, and must have the other branch's strides."""
        layout = {"memory_format": torch.contiguous_format}
        with self.faking():
            value = value_of(node).clone(**layout)
        return self._call(aten.clone.default, (node,), layout, value)


def _by_name(op: OpOverload, args: list[Any], kwargs: Json) -> Json:
    parameters = schema_of(op).arguments
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    return defaults | dict(zip((p.name for p in parameters), args, strict=False)) | kwargs


def _written(op: OpOverload, args: list[Any], kwargs: Json) -> Json:
    given = _by_name(op, args, kwargs)
    return {p.name: given[p.name] for p in schema_of(op).arguments if p.is_write and given[p.name]}


def _nested_as_returns(op: OpOverload, values: list[Any]) -> Any:
    """The flat results in the shape that the op returns them in."""
    returns = schema_of(op).returns
    nested, rest = [], list(values)
    for index, declared in enumerate(returns):
        if isinstance(declared.type, torch.ListType):
            count = len(rest) - (len(returns) - index - 1)
            nested.append([rest.pop(0) for _ in range(count)])
        else:
            nested.append(rest.pop(0))
    return tuple(nested) if len(nested) > 1 else nested[0] if nested else None
