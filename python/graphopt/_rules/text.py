"""Spells the nodes and the custom ops of a graph file in the language of rule files."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from graphopt._errors import UnsupportedError
from graphopt._torch import schema_of

Json = dict[str, Any]

# These say where a result is put, and not what it is.
_PLACEMENT = ("device", "layout", "pin_memory")
_SMALLEST_SYMBOLIC_SIZE = 2


def _substitute(expression: int | str, symbols: Mapping[str, str]) -> str:
    def spell(match: re.Match[str]) -> str:
        if match[0] not in symbols:
            raise UnsupportedError(f"a rule cannot express the size {expression}")
        return symbols[match[0]]

    if re.search(r"\b(floor|ceil|trunc|round)\(", str(expression)):
        raise UnsupportedError(f"a rule cannot express the size {expression}")
    return re.sub(r"\bs\d+\b", spell, re.sub(r"\bfloat\(", "mul(1.0, ", str(expression)))


def _argument(value: Any, tensor: Callable[[str], str], number: Callable[[Any], str]) -> str:
    match value:
        case str():
            return tensor(value.removeprefix("%"))
        case list():
            return f"[{', '.join(_argument(item, tensor, number) for item in value)}]"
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
        self, document: Json, tensors: Sequence[str], floats: Mapping[float, str], taken: set[str]
    ) -> None:
        inputs = document["forward"]["inputs"]
        self.names = {entry["name"]: name for entry, name in zip(inputs, tensors, strict=True)}
        self._document = document
        self._floats = floats
        self._taken = taken
        self._sizes = {
            f"{self.names[entry['name']]}_{dim}": size
            for entry in inputs
            for dim, size in enumerate(entry["type"]["sizes"])
        }
        self._symbols = {str(size): name for name, size in reversed(self._sizes.items())}

    def conditions(self) -> list[str]:
        """What tracing assumed of the sizes."""
        sizes = {name: _substitute(size, self._symbols) for name, size in self._sizes.items()}
        conditions = [f"{name} == {size}" for name, size in sizes.items() if name != size]
        conditions += [_substitute(g, self._symbols) for g in self._document.get("guards", [])]
        for symbol in self._document.get("symbols", []):
            name = _substitute(symbol["name"], self._symbols)
            if symbol.get("min", 0) > _SMALLEST_SYMBOLIC_SIZE:
                conditions.append(f"{name} >= {symbol['min']}")
            if "max" in symbol:
                conditions.append(f"{name} <= {symbol['max']}")
        return conditions

    def define(self, value: str) -> str:
        # Every name has a number, so none hides a word of the language.
        stem = re.sub(r"^_+|_\d+$", "", value)
        count = 1
        while (name := f"{stem}_{count}") in self._taken:
            count += 1
        self._taken.add(name)
        self.names[value] = name
        return name

    def assignment(self, node: Json) -> str:
        if node["op"].startswith(("aten.as_strided", "higher_order.")):
            raise UnsupportedError(f"a rule cannot hold {node['op']}, which depends on storage")
        keywords = {k: v for k, v in node.get("kwargs", {}).items() if k not in _PLACEMENT}
        arguments = [self._argument(value) for value in node["args"]]
        arguments += [f"{key}={self._argument(value)}" for key, value in keywords.items()]
        call = f"{node['op'].replace('.', '::', 1)}({', '.join(arguments)})"
        results = [self.define(result["name"]) if result else "_" for result in node["results"]]
        if len(results) == 1 and str(schema_of(_overload(node["op"]))).endswith("[]"):
            call += "[0]"
        return f"{', '.join(results)} = {call}"

    def _argument(self, value: Any) -> str:
        def number(given: Any) -> str:
            return self._floats.get(given) or _substitute(given, self._symbols)

        return _argument(value, self.names.__getitem__, number)


def _overload(name: str) -> Any:
    namespace, op, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def _shape_case(node: Json, types: Mapping[str, Json]) -> str:
    """What the op's fake function did at this call, in terms of the op's own parameters."""
    parameters = [argument.name for argument in schema_of(_overload(node["op"])).arguments]
    arguments = dict(zip(parameters, node["args"], strict=False)) | node.get("kwargs", {})
    known: dict[str, str] = {}
    operands, conditions = [], []

    def size_name(size: int | str, name: str) -> str:
        return str(size) if isinstance(size, int) else known.setdefault(size, name)

    for name, value in arguments.items():
        match value:
            case str():
                kind = types[value[1:]]
                sizes = [size_name(size, f"{name}_{d}") for d, size in enumerate(kind["sizes"])]
                operands.append(f"{name}: {kind['dtype']}[{', '.join(sizes)}]")
            case {"int": size}:
                known.setdefault(size, name)
            case list() if not all(isinstance(item, int) for item in value):
                for index, item in enumerate(value):
                    if isinstance(item, str):
                        for dim, size in enumerate(types[item[1:]]["sizes"]):
                            size_name(size, f"{name}[{index}].size({dim})")
                    elif isinstance(item, dict) and "int" in item:
                        size_name(item["int"], f"{name}[{index}]")
            case {"float": _}:
                pass
            case _:
                conditions.append(f" where {name} == {_argument(value, str, str)}")

    results = []
    for result in node["results"]:
        if result is None:
            raise UnsupportedError(f"{node['op']} returns None, which a rule cannot declare")
        sizes = [known.get(size) or _substitute(size, known) for size in result["type"]["sizes"]]
        results.append(f"{result['type']['dtype']}[{', '.join(sizes)}]")
    return f"{', '.join(operands)} -> {', '.join(results)}{''.join(conditions)}".strip()


def declare_ops(documents: Iterable[Json]) -> str:
    cases: dict[str, dict[str, None]] = {}
    for document in documents:
        backward = document.get("backward", {})
        nodes = document["forward"]["nodes"] + backward.get("nodes", [])
        values = document["forward"]["inputs"] + backward.get("tangents", [])
        values += [result for node in nodes for result in node["results"] if result]
        types = {value["name"]: value["type"] for value in values}
        for node in nodes:
            if schema := document.get("schemas", {}).get(node["op"]):
                cases.setdefault(schema, {})[_shape_case(node, types)] = None
    return "".join(
        f"op {schema}:\n" + "".join(f"    {line}\n" for line in lines) + "\n"
        for schema, lines in cases.items()
    )
