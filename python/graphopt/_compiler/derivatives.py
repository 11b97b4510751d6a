"""Traces the derivative that a custom op has in this process."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphopt._capture.export import export
from graphopt._errors import UnsupportedError
from graphopt._files import temporary_folder
from graphopt._fx.arguments import decode_argument, find_op
from graphopt._fx.expressions import Evaluator, symbols_in
from graphopt._fx.sizes import Json
from graphopt._torch import pytree


def trace_derivative(call: Json, is_wanted: list[bool]) -> Json:
    """`call` is a graph of one node. The answer has its pair, or says why there is none."""
    try:
        return {"pair": _trace(call, is_wanted)}
    except Exception as error:  # The user's code runs on tensors without data, and may not like it.
        return {"unsupported": f"its registered derivative cannot be traced: {error}"}


def _trace(call: Json, is_wanted: list[bool]) -> Json:
    inputs, (node,) = call["forward"]["inputs"], call["forward"]["nodes"]
    examples = {symbol["name"]: symbol["example"] for symbol in call.get("symbols", [])}
    at_examples = Evaluator(examples.__getitem__)
    names: dict[str, str] = {}  # for each distinct symbolic size
    tensors, dynamic = [], []
    for entry, needs_gradient in zip(inputs, is_wanted, strict=True):
        kind = entry["type"]
        sizes = [*map(at_examples, kind["sizes"])]
        options = {"dtype": getattr(torch, kind["dtype"]), "device": kind.get("device", "cpu")}
        tensors.append(torch.empty(sizes, **options, requires_grad=needs_gradient))
        symbolic = {dim: size for dim, size in enumerate(kind["sizes"]) if isinstance(size, str)}
        dynamic.append({d: names.setdefault(s, f"n{len(names)}") for d, s in symbolic.items()})

    def constant(expression: Any) -> Any:
        if symbols_in(expression):
            raise UnsupportedError(f"the op takes the symbolic number {expression}")
        return at_examples(expression)

    def forward(*operands: Tensor) -> list[Tensor]:
        by_name = {entry["name"]: x for entry, x in zip(inputs, operands, strict=True)}
        args = decode_argument(node["args"], by_name.__getitem__, constant)
        kwargs = {
            name: decode_argument(given, by_name.__getitem__, constant)
            for name, given in node.get("kwargs", {}).items()
        }
        results = pytree.tree_leaves(find_op(node["op"])(*args, **kwargs))
        return [result for result in results if result is not None]

    with temporary_folder() as folder:
        export(forward, tensors, path := Path(folder, "pair.json"), dynamic)
        pair: Json = json.loads(path.read_bytes())
    return pair
