"""One form of a traced rule: its lines for arguments of certain ranks and dtypes."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphopt._capture.export import export
from graphopt._capture.spelling import unqualified
from graphopt._errors import UnsupportedError
from graphopt._files import temporary_folder
from graphopt._rules.shape_cases import ShapeCase, shape_cases
from graphopt._rules.text import Json, Speller, types_in
from graphopt._torch import pytree, schema_of

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_MAY_DO_NOTHING = ("alias", "clone", "expand", "slice", "view", "_unsafe_view")
# How PyTorch takes these apart depends on strides and gradients, and a pattern sees through that.
_PRODUCTS = ("aten.linear", "aten.matmul")


@dataclass(frozen=True)
class Form:
    parameters: tuple[str, ...]
    pattern: tuple[str, ...]
    rest: tuple[str, ...]  # the lines after `match`
    shape_cases: tuple[ShapeCase, ...]
    # The dims that the pattern and the replacement work along, counted from the back.
    axes: tuple[frozenset[int], frozenset[int]]


class FormTracer:
    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        names: list[str],
        examples: Sequence[Any],
    ) -> None:
        self._pattern, self._replacement, self.names = pattern, replacement, names
        floats = {
            name: x
            for name, x in zip(names, examples, strict=True)
            if isinstance(x, Tensor) and x.dtype in FLOATS
        }
        # The tensor whose dtype the rule's casts follow.
        self.lead = max(floats, key=lambda name: floats[name].ndim, default=None)
        self._keeps_dtypes: list[bool] | None = None  # by output, for the examples themselves
        self.own = self.trace(examples)

    def trace(self, examples: Sequence[Any], autocast: bool = False, seed: float = 0.3141) -> Form:
        args = list(examples)
        parameters, tensors, floats, conditions = [], [], {}, []
        dtypes: dict[str, str] = {}
        device = "cpu"
        for index, (name, arg) in enumerate(zip(self.names, examples, strict=True)):
            if isinstance(arg, Tensor):
                args[index] = arg.detach().new_empty(arg.shape).requires_grad_(arg.requires_grad)
                sizes = ", ".join(f"{name}_{dim}" for dim in range(arg.ndim))
                dtype = "" if arg.dtype in FLOATS else unqualified(arg.dtype)
                parameters.append(f"{name}: {dtype}[{sizes}]")
                conditions += [] if dtype else [f"{name}.is_floating_point()"]
                tensors.append(name)
                if name == self.lead:
                    dtypes, device = {unqualified(arg.dtype): f"{name}.dtype"}, arg.device.type
            elif isinstance(arg, float):
                args[index] = seed + (index + 1) / 1009  # no number that a model would use
                parameters.append(f"{name}: Scalar")
                floats[args[index]] = name
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            old = _trace(self._pattern, args, len(tensors), with_backward=False)
            new = self._trace_replacement(args, len(tensors))
        generic = None if autocast else next(iter(dtypes), None)
        if autocast:
            dtypes = {"bfloat16": "autocast_dtype"}
            parameters.append("autocast_dtype: DType")
            conditions.append("autocast_dtype == bfloat16 or autocast_dtype == float16")

        taken = {*self.names, *re.findall(r"\w+", " ".join(parameters))}
        before, after = (Speller(doc, tensors, floats, dtypes, taken) for doc in (old, new))
        pattern = tuple(_pattern(old["forward"], before))
        if autocast and not any(".to(autocast_dtype)" in line for line in pattern):
            raise UnsupportedError("autocast does not change the pattern")
        conditions += before.conditions() + after.conditions()
        rest = [f"where {condition}" for condition in dict.fromkeys(conditions)]
        rest += _replacement(new, after, self._matched_names(old, new, before))
        cases = (*shape_cases(old, generic), *shape_cases(new, generic))
        return Form(
            tuple(parameters),
            pattern,
            tuple(rest),
            cases,
            (frozenset(_axes(old)), frozenset(_axes(new))),
        )

    def _trace_replacement(self, args: Sequence[Any], count: int) -> Json:
        """The compiler differentiates ATen ops. Anything else has its backward written out."""
        document = _trace(self._replacement, args, count, with_backward=False)
        has_function = any(
            node.get("autograd") == "custom" for node in document["forward"]["nodes"]
        )
        needs_gradient = any(getattr(arg, "requires_grad", False) for arg in args)
        if has_function and not needs_gradient:  # Only a trace can keep its backward.
            args = [
                x.detach().requires_grad_(x.dtype in FLOATS) if isinstance(x, Tensor) else x
                for x in args
            ]
        if has_function or ("schemas" in document and needs_gradient):
            return _trace(self._replacement, args, count, with_backward=True)
        return document

    def _matched_names(self, old: Json, new: Json, before: Speller) -> list[str | None]:
        """For each output, the value whose dtype it must have, unless the rule changes that."""
        ours, theirs = ([x["value"] for x in doc["forward"]["outputs"]] for doc in (old, new))
        if len(ours) != len(theirs):
            raise ValueError(
                f"the pattern gives {len(ours)} tensors, the replacement {len(theirs)}"
            )
        if self._keeps_dtypes is None:
            self._keeps_dtypes = [
                types_in(old)[a]["dtype"] == types_in(new)[b]["dtype"]
                for a, b in zip(ours, theirs, strict=True)
            ]
        pairs = zip(ours, self._keeps_dtypes, strict=True)
        return [before.names[value] if keeps else None for value, keeps in pairs]


def _trace(
    function: Callable[..., Any], args: Sequence[Any], count: int, with_backward: bool
) -> Json:
    def traced(keep: Sequence[str]) -> Json:
        with temporary_folder() as folder, torch.set_grad_enabled(with_backward):
            path = Path(folder, "trace.json")
            export(lambda *given: function(*given), args, path, dynamic=True, keep=keep)
            result: Json = json.loads(path.read_bytes())
        return result

    document = traced(() if with_backward else _PRODUCTS)
    types = types_in(document)
    products = [n for n in document["forward"]["nodes"] if n["op"].startswith(_PRODUCTS)]
    if any(len(types[x[1:]]["sizes"]) < 2 for node in products for x in node["args"][:2]):
        document = traced(())  # A rule's products take no vectors.
    if "constants" in document or "mutations" in document["forward"]:
        raise UnsupportedError("a rule can neither write to a tensor nor hold one; pass it in")
    if len(document["forward"]["inputs"]) != count:
        raise UnsupportedError("a rule's tensors must be arguments of their own, not in containers")
    return document


def _axes(document: Json) -> Iterator[int]:
    types = types_in(document)
    for node in document["forward"]["nodes"]:
        if not node["op"].startswith("aten."):
            continue
        _, packet, overload = node["op"].split(".")
        schema = schema_of(getattr(getattr(torch.ops.aten, packet), overload))
        given = dict(zip((x.name for x in schema.arguments), node["args"], strict=False))
        given |= node.get("kwargs", {})
        subjects = re.findall(r'"%(\w+)"', json.dumps(node["args"]))
        if not subjects or packet in ("squeeze", "unsqueeze"):
            continue
        rank = len(types[subjects[0]]["sizes"])
        dims = pytree.tree_leaves([given.get(name) for name in ("dim", "dim0", "dim1")])
        yield from (dim - rank if dim >= 0 else dim for dim in dims if isinstance(dim, int))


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


def _replacement(document: Json, speller: Speller, matched: list[str | None]) -> Iterator[str]:
    forward, backward = document["forward"], document.get("backward")
    for node in forward["nodes"]:
        yield from speller.building(node)
    results = [
        speller.names[output["value"]] + (f".to({old}.dtype)" if old else "")
        for output, old in zip(forward["outputs"], matched, strict=True)
    ]
    yield f"replace {', '.join(results)}"
    if not backward:
        return
    tangents = ["_"] * len(forward["outputs"])
    for tangent in backward["tangents"]:
        tangents[tangent["output"]] = speller.define(tangent["name"])
    yield f"backward {', '.join(tangents)}"
    for node in backward["nodes"]:
        yield from speller.building(node)
    for gradient in backward["gradients"]:
        yield f"gradient {speller.names[gradient['input']]} = {speller.names[gradient['value']]}"
