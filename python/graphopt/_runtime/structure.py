"""Describes nests of tensors and constants as JSON, and takes them apart or rebuilds them.

A description is one of
    {"tensor": i}, {"number": i}        the library's i-th input or output
    {"constant": literal}               a value that was fixed at capture
    {"type": "module:name", "context": ..., "items": [...]}        a container that pytree knows
"""

import collections
import functools
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphopt._errors import UnsupportedError
from graphopt._torch import pytree

Description = dict[str, Any]


def literal(value: object, path: str) -> Any:
    """A constant as JSON. Plain data stands for itself."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    raise UnsupportedError(
        f"{path} has the type {type(value).__qualname__}, which is not a tensor, a number, a "
        "string or a container of those; leave it out, or register it with torch.utils._pytree"
    )


def _constant(encoded: Any) -> Any:
    match encoded:
        case {"float": text}:
            return float(text)
        case {"dtype": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
    return encoded


def _open(value: object) -> tuple[list[Any], Any] | None:
    """A container's items and its pytree context, which for a named tuple is the field names."""
    if pytree.is_namedtuple_instance(value):
        return list(value), list(value._fields)  # type: ignore[attr-defined, call-overload]
    if isinstance(value, torch.Size):
        return list(value), None
    node = pytree.SUPPORTED_NODES.get(type(value))
    return node.flatten_fn(value) if node else None


def _has_keys(context: Any, items: Sequence[Any]) -> bool:
    is_list = isinstance(context, list) and len(context) == len(items)
    return is_list and all(isinstance(key, (str, int)) for key in context)


def _item_paths(path: str, context: Any, items: Sequence[Any]) -> list[str]:
    return [
        f"{path}.{key}" for key in (context if _has_keys(context, items) else range(len(items)))
    ]


def map_leaves(value: Any, path: str, leaf: Callable[[Any, str], Description]) -> Description:
    """Describes `value`, with `leaf` describing all that is not a container."""
    opened = _open(value)
    if opened is None:
        return leaf(value, path)
    items, context = opened
    if json.loads(json.dumps(context, default=repr)) != context:
        raise UnsupportedError(f"the structure of {path} cannot be written as JSON")
    paths = _item_paths(path, context, items)
    return {
        "type": f"{type(value).__module__}:{type(value).__qualname__}",
        "context": context,
        "items": [map_leaves(item, p, leaf) for item, p in zip(items, paths, strict=True)],
    }


def tuple_of(items: list[Description]) -> Description:
    return {"type": "builtins:tuple", "context": None, "items": items}


def leaves(description: Description) -> list[Description]:
    if "items" not in description:
        return [description]
    return [leaf for item in description["items"] for leaf in leaves(item)]


def collect(description: Description, value: Any, path: str, tensors: dict[int, Any]) -> None:
    """Files the tensors in `value` by input index, and checks that the rest is as described."""
    if "tensor" in description:
        tensors[description["tensor"]] = value
        return
    if "constant" in description:
        expected = _constant(description["constant"])
        if isinstance(value, torch.Tensor) or repr(value) != repr(expected):
            raise ValueError(f"{path} was {expected!r} at export and cannot become {value!r}")
        return
    context, described = description["context"], description["items"]
    if isinstance(value, Mapping) and _has_keys(context, described) and set(value) == set(context):
        items, found = [value[key] for key in context], context
    else:
        items, found = _open(value) or ([], NotImplemented)
    if found != context or len(items) != len(described):
        name = description["type"].partition(":")[2]
        contents = f"the keys {context}" if context else f"{len(described)} items"
        raise TypeError(f"{path} must be a {name} with {contents}, as it was at export")
    paths = _item_paths(path, context, items)
    for item_description, item, item_path in zip(described, items, paths, strict=True):
        collect(item_description, item, item_path, tensors)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields)


def build(description: Description, outputs: Sequence[torch.Tensor]) -> Any:
    if "tensor" in description:
        return outputs[description["tensor"]]
    if "number" in description:
        return outputs[description["number"]].item()
    if "constant" in description:
        return _constant(description["constant"])
    items = [build(item, outputs) for item in description["items"]]
    context = description["context"]
    # A file never causes an import, so a type that is not loaded becomes a dict or a tuple.
    module, _, name = description["type"].partition(":")
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, part, None)
    if kind is collections.namedtuple:
        kind = _named_tuple(tuple(context))
    if kind is torch.Size:
        return kind(items)
    if pytree.is_namedtuple_class(kind):
        return kind._make(items)
    if isinstance(kind, type) and kind in pytree.SUPPORTED_NODES:
        return pytree.SUPPORTED_NODES[kind].unflatten_fn(items, context)
    is_keyed = context is not None and _has_keys(context, items)
    return dict(zip(context, items, strict=True)) if is_keyed else tuple(items)
