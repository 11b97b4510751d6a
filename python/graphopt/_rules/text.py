"""Spells the nodes of a graph file in the language of rule files."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphopt._errors import UnsupportedError
from graphopt._fx.arguments import find_op
from graphopt._torch import schema_of

Json = dict[str, Any]

# These say where a result is put, and not what it is.
_PLACEMENT = ("device", "layout", "pin_memory")
_FUNCTIONS = {"aten.linear.default": "linear", "aten.matmul.default": "matmul"}
_SMALLEST_SYMBOLIC_SIZE = 2


def types_in(document: Json) -> dict[str, Json]:
    backward = document.get("backward", {})
    nodes = document["forward"]["nodes"] + backward.get("nodes", [])
    values = document["forward"]["inputs"] + backward.get("tangents", [])
    values += [result for node in nodes for result in node["results"] if result]
    return {value["name"]: value["type"] for value in values}


def substitute(expression: int | str, symbols: Mapping[str, str]) -> str:
    def spell(match: re.Match[str]) -> str:
        if match[0] not in symbols:
            raise UnsupportedError(f"a rule cannot express the size {expression}")
        return symbols[match[0]]

    if re.search(r"\b(floor|ceil|trunc|round)\(", str(expression)):
        raise UnsupportedError(f"a rule cannot express the size {expression}")
    return re.sub(r"\bs\d+\b", spell, re.sub(r"\bfloat\(", "mul(1.0, ", str(expression)))


def spell_argument(value: Any, tensor: Callable[[str], str], number: Callable[[Any], str]) -> str:
    match value:
        case str():
            return tensor(value.removeprefix("%"))
        case list():
            return f"[{', '.join(spell_argument(item, tensor, number) for item in value)}]"
        case {"int": given} | {"float": given}:
            return number(given)
        case {"string": text}:
            return json.dumps(text, ensure_ascii=False)
        case {"dtype": word} | {"memory_format": word}:
            return str(word)
        case dict():
            raise UnsupportedError(f"a rule cannot express the argument {value}")
    return str(value)


class Speller:
    """Gives a traced function's values the names that they have in its rule."""

    def __init__(
        self,
        document: Json,
        tensors: Sequence[str],
        floats: Mapping[float, str],
        dtypes: Mapping[str, str],
        taken: set[str],
    ) -> None:
        """`floats` and `dtypes` say what the rule has in the place of those that were traced."""
        inputs = document["forward"]["inputs"]
        self.names = {entry["name"]: name for entry, name in zip(inputs, tensors, strict=True)}
        self._document = document
        self._types = types_in(document)
        self._floats, self._dtypes = floats, dtypes
        self._taken = taken
        self._sizes = {
            f"{self.names[entry['name']]}_{dim}": size
            for entry in inputs
            for dim, size in enumerate(entry["type"]["sizes"])
        }
        self._symbols = {str(size): name for name, size in reversed(self._sizes.items())}

    def conditions(self) -> list[str]:
        """What tracing assumed of the sizes."""
        sizes = {name: substitute(size, self._symbols) for name, size in self._sizes.items()}
        conditions = [f"{name} == {size}" for name, size in sizes.items() if name != size]
        conditions += [substitute(g, self._symbols) for g in self._document.get("guards", [])]
        for symbol in self._document.get("symbols", []):
            name = substitute(symbol["name"], self._symbols)
            if symbol.get("min", 0) > _SMALLEST_SYMBOLIC_SIZE:
                conditions.append(f"{name} >= {symbol['min']}")
            if "max" in symbol:
                conditions.append(f"{name} <= {symbol['max']}")
        return conditions

    def define(self, value: str) -> str:
        self.names[value] = self._fresh_name(value)
        return self.names[value]

    def _fresh_name(self, hint: str) -> str:
        # Every name has a number, so none hides a word of the language.
        stem = re.sub(r"^_+|_\d+$", "", hint)
        count = 1
        while (name := f"{stem}_{count}") in self._taken:
            count += 1
        self._taken.add(name)
        return name

    def building(self, node: Json) -> Iterator[str]:
        """Operands that had one dtype in the trace get one again, unless the op promotes them."""
        given = [*node["args"], *node.get("kwargs", {}).values()]
        by_dtype: dict[str, dict[str, None]] = {}
        for value in (x[1:] for x in given if isinstance(x, str)):
            by_dtype.setdefault(self._types[value]["dtype"], {})[value] = None
        op = find_op(node["op"])
        promotes = torch.Tag.pointwise in op.tags and op.overloadpacket is not torch.ops.aten.lerp
        casts: dict[str, str] = {}
        for dtype, values in by_dtype.items():
            if len(values) > 1 and not promotes and getattr(torch, dtype).is_floating_point:
                common = self._fresh_name("dtype")
                dtypes = (f"{self.names[value]}.dtype" for value in values)
                yield f"{common} = {functools.reduce('promote_types({}, {})'.format, dtypes)}"
                casts |= {value: f"{self.names[value]}.to({common})" for value in values}
        yield self.assignment(node, casts)
        if node.get("autograd") == "off":
            for value in (result["name"] for result in node["results"] if result):
                self.names[value] += ".detach()"

    def assignment(self, node: Json, casts: Mapping[str, str] | None = None) -> str:
        if node["op"].startswith(("aten.as_strided", "higher_order.")):
            raise UnsupportedError(f"a rule cannot hold {node['op']}, which depends on storage")
        keywords = {k: v for k, v in node.get("kwargs", {}).items() if k not in _PLACEMENT}
        names = {**self.names, **(casts or {})}
        arguments = [self._argument(value, names) for value in node["args"]]
        named = {key: self._argument(value, names) for key, value in keywords.items()}
        function = _FUNCTIONS.get(node["op"]) or node["op"].replace(".", "::", 1)
        call = f"{function}({', '.join([*arguments, *map('='.join, named.items())])})"
        if node["op"] == "aten._to_copy.default" and [*named] == ["dtype"]:
            call = f"{arguments[0]}.to({named['dtype']})"
        results = [self.define(result["name"]) if result else "_" for result in node["results"]]
        if len(results) == 1 and str(schema_of(find_op(node["op"]))).endswith("[]"):
            call += "[0]"
        return f"{', '.join(results)} = {call}"

    def _argument(self, value: Any, names: Mapping[str, str]) -> str:
        def number(given: Any) -> str:
            return self._floats.get(given) or substitute(given, self._symbols)

        if isinstance(value, dict) and value.get("dtype") in self._dtypes:
            return self._dtypes[value["dtype"]]
        return spell_argument(value, names.__getitem__, number)
