"""Spells names, types, ops and arguments as the graph format does."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphopt._capture.module_calls import Operand
from graphopt._capture.symbols import Symbols
from graphopt._errors import UnsupportedError
from graphopt._torch import HigherOrderOperator, OpOverload, pytree, schema_of

Json = dict[str, Any]

_HIGHER_ORDER_OPS = ("auto_functionalized", "auto_functionalized_v2")
_BYTE_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_ENUMERATIONS = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


def unqualified(value: object) -> str:
    return str(value).removeprefix("torch.")


class Spelling:
    """It gathers the schemas and the tags of the ops that it names."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.schemas: dict[str, str] = {}
        self.tags: dict[str, list[str]] = {}
        self._taken: set[str] = set()

    def fresh_name(self, hint: str) -> str:
        name = stem = re.sub(r"\W|^(?=\d)|^$", "_", hint, flags=re.ASCII)
        suffix = 0
        while name in self._taken:
            suffix += 1
            name = f"{stem}_{suffix}"
        self._taken.add(name)
        return name

    def type_of(self, value: object) -> Json:
        if not isinstance(value, Tensor):
            raise UnsupportedError(f"a value of type {type(value).__name__} is not a tensor")
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise UnsupportedError("sparse, nested and quantized tensors are not supported")
        if value.dtype.itemsize == 1 and value.dtype not in _BYTE_DTYPES:
            raise UnsupportedError(f"tensors of {unqualified(value.dtype)} are not supported")
        integer = self.symbols.integer
        result: Json = {
            "dtype": unqualified(value.dtype),
            "sizes": [integer(size) for size in value.shape],
            "strides": [self.symbols.stride(stride) for stride in value.stride()],
        }
        if offset := integer(value.storage_offset()):
            result["offset"] = offset
        if value.device.type != "cpu":
            result["device"] = str(value.device)
        return result

    def op_name(self, op: object) -> str:
        if isinstance(op, OpOverload):
            if op.namespace != "aten":
                self.schemas[str(op)] = str(schema_of(op))
            if op.namespace == "prims":
                is_random = torch.Tag.nondeterministic_seeded in op.tags
                self.tags[str(op)] = ["nondeterministic_seeded"] if is_random else []
            return str(op)
        name = getattr(op, "__name__", op)
        if isinstance(op, HigherOrderOperator) and name in _HIGHER_ORDER_OPS:
            return f"higher_order.{name}"
        raise UnsupportedError(f"the graph format cannot express '{name}'")

    def argument(self, value: object, tensor: Callable[[Any], Any]) -> Any:
        """`tensor` spells whatever stands for one."""
        symbols = self.symbols
        match value:
            case fx.Node() | Tensor() | Operand():
                return tensor(value)
            case None | bool() | int():
                return value
            case torch.SymInt():
                integer = symbols.integer(value)
                return integer if isinstance(integer, int) else {"int": integer}
            case float() | torch.SymFloat():
                return {"float": symbols.real(value)}
            case torch.SymBool() if value.node.expr.is_Atom and not value.node.expr.free_symbols:
                return bool(value.node.expr)
            case complex():
                return {"complex": [symbols.real(value.real), symbols.real(value.imag)]}
            case str():
                return {"string": value}
            case torch.device():
                return {"device": str(value)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {_ENUMERATIONS[type(value)]: unqualified(value)}
            case OpOverload():
                return {"op": self.op_name(value)}
            case list() | tuple():
                return [self.argument(item, tensor) for item in value]
        raise UnsupportedError(f"the graph format has no argument of type {type(value).__name__}")


class CallWriter(Spelling):
    """Writes calls on fake tensors as further nodes of a graph with these symbols and values."""

    def __init__(
        self, env: ShapeEnv | None, symbols: Mapping[str, Any], values: Mapping[str, Tensor]
    ) -> None:
        sizes = {name: size for name, size in symbols.items() if isinstance(size, torch.SymInt)}
        super().__init__(Symbols(env, sizes.values(), sizes))
        self._taken.update(values)
        self._named = {id(tensor): (tensor, name) for name, tensor in values.items()}

    def name(self, tensor: object) -> str:
        if id(tensor) not in self._named:
            raise UnsupportedError(f"a {type(tensor).__name__} stands for a tensor of the graph")
        return self._named[id(tensor)][1]

    def write(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any], result: Any) -> Json:
        def spell(value: object) -> Any:
            return self.argument(value, lambda tensor: f"%{self.name(tensor)}")

        entry = {"op": self.op_name(op), "args": spell(args)}
        entry["kwargs"] = {name: spell(value) for name, value in kwargs.items()}
        entry["results"] = [self._define(op, leaf) for leaf in pytree.tree_leaves(result)]
        return entry

    def _define(self, op: OpOverload, tensor: Tensor | None) -> Json | None:
        if tensor is None:
            return None
        name = self.fresh_name(op.overloadpacket.__name__)
        self._named[id(tensor)] = tensor, name
        return {"name": name, "type": self.type_of(tensor)}
