"""Writes what a custom op's fake function did as the lines of an `op` block."""

from collections.abc import Iterator, Mapping

from graphopt._errors import UnsupportedError
from graphopt._fx.arguments import find_op
from graphopt._rules.text import Json, spell_argument, substitute, types_in
from graphopt._torch import schema_of

# The op's schema, the line, and the parameter whose dtype the line leaves open, if any.
ShapeCase = tuple[str, str, str | None]


def shape_cases(document: Json, generic: str | None) -> Iterator[ShapeCase]:
    """The dtype `generic` stands for whichever the op's first such operand has."""
    types = types_in(document)
    for node in document["forward"]["nodes"] + document.get("backward", {}).get("nodes", []):
        if schema := document.get("schemas", {}).get(node["op"]):
            yield schema, *_shape_case(node, types, generic)


def _shape_case(
    node: Json, types: Mapping[str, Json], generic: str | None
) -> tuple[str, str | None]:
    parameters = [argument.name for argument in schema_of(find_op(node["op"])).arguments]
    arguments = dict(zip(parameters, node["args"], strict=False)) | node.get("kwargs", {})
    known: dict[str, str] = {}
    operands, conditions = [], []
    tensors = {name: types[x[1:]] for name, x in arguments.items() if isinstance(x, str)}
    is_open = not any(isinstance(x, dict) and "dtype" in x for x in arguments.values())
    lead = next((n for n, kind in tensors.items() if is_open and kind["dtype"] == generic), None)

    def dtype_name(kind: Json) -> str:
        return f"{lead}.dtype" if lead and kind["dtype"] == generic else str(kind["dtype"])

    def size_name(size: int | str, name: str) -> str:
        return str(size) if isinstance(size, int) else known.setdefault(size, name)

    for name, value in arguments.items():
        match value:
            case str():
                kind = types[value[1:]]
                sizes = [size_name(size, f"{name}_{d}") for d, size in enumerate(kind["sizes"])]
                dtype = "" if name == lead else dtype_name(kind)
                operands.append(f"{name}: {dtype}[{', '.join(sizes)}]")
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
                conditions.append(f" where {name} == {spell_argument(value, str, str)}")

    results = []
    for result in node["results"]:
        if result is None:
            raise UnsupportedError(f"{node['op']} returns None, which a rule cannot declare")
        sizes = [known.get(size) or substitute(size, known) for size in result["type"]["sizes"]]
        results.append(f"{dtype_name(result['type'])}[{', '.join(sizes)}]")
    return f"{', '.join(operands)} -> {', '.join(results)}{''.join(conditions)}".strip(), lead
