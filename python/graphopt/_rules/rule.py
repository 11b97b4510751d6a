"""graphopt.rule: traces two functions, and writes them in the language of rule files."""

import inspect
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from graphopt._capture.export import export
from graphopt._errors import UnsupportedError
from graphopt._files import temporary_folder, write_atomically
from graphopt._rules.text import Json, Speller, declare_ops

_MAY_DO_NOTHING = ("alias", "clone", "expand", "slice", "view", "_unsafe_view")


@dataclass(frozen=True)
class Rule:
    """A rule for the `rules` option of torch.compile. `text` is what a rule file would hold."""

    name: str
    text: str

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.text.encode())


def rule(
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    example_args: Sequence[Any],
    *,
    name: str | None = None,
) -> Rule:
    """A rule that replaces what `pattern` computes with what `replacement` does.

    It applies to tensors of the examples' dtypes and ranks, at any sizes. A float among the
    arguments stands for any number. If an example needs a gradient, the replacement's own backward
    takes the place of the pattern's.
    """
    name = name or re.sub(r"\W+", "", getattr(pattern, "__name__", "rule"))
    if not name.isidentifier():
        raise ValueError(f"a rule's name must be an identifier, not {name!r}")
    names = _parameter_names(pattern, len(example_args))
    # A float is recognized in a graph by its value, which therefore must not be a usual one. With
    # other values the text must be the same, or else a number in it was computed from one of them.
    seeds = (0.3141, 0.2718) if any(isinstance(arg, float) for arg in example_args) else (0.0,)
    texts = {_write(name, pattern, replacement, names, example_args, seed) for seed in seeds}
    if len(texts) > 1:
        raise UnsupportedError(
            f"rule '{name}' computes with one of its float arguments in Python; pass the result "
            "as the argument instead, or write a rule file"
        )
    return Rule(name, texts.pop())


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin
        return [f"arg{n}" for n in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"arg{n}" for n in range(count)]


def _trace(function: Callable[..., Any], args: Sequence[Any]) -> Json:
    with temporary_folder() as folder:
        path = Path(folder, "trace.json")
        export(lambda *given: function(*given), args, path, dynamic=True)
        document: Json = json.loads(path.read_bytes())
    if "constants" in document or "mutations" in document["forward"]:
        raise UnsupportedError("a rule can neither write to a tensor nor hold one; pass it in")
    return document


def _write(
    name: str,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    names: list[str],
    examples: Sequence[Any],
    seed: float,
) -> str:
    args = list(examples)
    parameters, tensors, floats = [], [], {}
    for index, (parameter, arg) in enumerate(zip(names, examples, strict=True)):
        if isinstance(arg, Tensor):
            args[index] = arg.detach().new_empty(arg.shape).requires_grad_(arg.requires_grad)
            sizes = ", ".join(f"{parameter}_{dim}" for dim in range(arg.ndim))
            parameters.append(f"{parameter}: {str(arg.dtype).removeprefix('torch.')}[{sizes}]")
            tensors.append(parameter)
        elif isinstance(arg, float):
            args[index] = seed + (index + 1) / 1009
            parameters.append(f"{parameter}: Scalar")
            floats[args[index]] = parameter

    old, new = _trace(pattern, args), _trace(replacement, args)
    if any(len(document["forward"]["inputs"]) != len(tensors) for document in (old, new)):
        raise UnsupportedError("a rule's tensors must be arguments of their own, not in containers")
    taken = {*names, *re.findall(r"\w+", " ".join(parameters))}
    before, after = Speller(old, tensors, floats, taken), Speller(new, tensors, floats, taken)
    lines = [
        *_pattern(old["forward"], before),
        *(f"where {c}" for c in dict.fromkeys(before.conditions() + after.conditions())),
        *_replacement(new, after),
    ]
    body = "".join(f"    {line}\n" for line in lines)
    return f"version 1\n\n{declare_ops((old, new))}rule {name}({', '.join(parameters)}):\n{body}"


def _needed(nodes: list[Json], outputs: Iterable[str]) -> list[Json]:
    wanted = set(outputs)
    needed = []
    for node in reversed(nodes):
        if any(result and result["name"] in wanted for result in node["results"]):
            needed.append(node)
            wanted.update(re.findall(r'"%(\w+)"', json.dumps([node["args"], node.get("kwargs")])))
    return needed[::-1]


def _pattern(forward: Json, speller: Speller) -> Iterator[str]:
    outputs = [output["value"] for output in forward["outputs"]]
    sizes = {entry["name"]: entry["type"]["sizes"] for entry in forward["inputs"]}
    for node in _needed(forward["nodes"], outputs):
        sizes |= {result["name"]: result["type"]["sizes"] for result in node["results"] if result}
        if node["op"].split(".")[1] in _MAY_DO_NOTHING:
            source, result = node["args"][0][1:], node["results"][0]["name"]
            if sizes[source] == sizes[result]:
                speller.names[result] = speller.names[source]
                continue
        yield speller.assignment(node)
    yield f"match {', '.join(speller.names[output] for output in outputs)}"


def _replacement(document: Json, speller: Speller) -> Iterator[str]:
    forward, backward = document["forward"], document.get("backward")
    yield from map(speller.assignment, forward["nodes"])
    yield f"replace {', '.join(speller.names[output['value']] for output in forward['outputs'])}"
    if not backward:
        return
    tangents = ["_"] * len(forward["outputs"])
    for tangent in backward["tangents"]:
        tangents[tangent["output"]] = speller.define(tangent["name"])
    yield f"backward {', '.join(tangents)}"
    yield from map(speller.assignment, backward["nodes"])
    for gradient in backward["gradients"]:
        yield f"gradient {speller.names[gradient['input']]} = {speller.names[gradient['value']]}"
