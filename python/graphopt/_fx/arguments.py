"""Reads the ops and the arguments of the graph format."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from graphopt._errors import Error, UnsupportedError
from graphopt._torch import OpOverload

_ENUMERATIONS = ("dtype", "layout", "memory_format")


def find_op(name: str) -> OpOverload:
    if name.startswith("graphopt."):
        raise UnsupportedError(f"{name} is internal to graphopt; emit with another --opset")
    try:
        op: OpOverload = operator.attrgetter(name)(torch.ops)
    except AttributeError:
        raise Error(f"the graph calls {name}, which is not registered in this process") from None
    return op


def decode_argument(given: Any, tensor: Callable[[str], Any], number: Callable[[Any], Any]) -> Any:
    """`tensor` takes a value's name, and `number` an expression."""
    match given:
        case str():
            return tensor(given.removeprefix("%"))
        case list():
            return [decode_argument(item, tensor, number) for item in given]
        case {"int": text}:
            return number(text)
        case {"float": text}:
            value = number(text)
            return float(value) if isinstance(value, int) else value
        case {"complex": parts}:
            return complex(*map(number, parts))
        case {"string": text}:
            return text
        case {"device": name}:
            return torch.device(name)
        case {"op": name}:
            return find_op(name)
        case dict():
            return getattr(torch, next(given[key] for key in _ENUMERATIONS if key in given))
    return given
