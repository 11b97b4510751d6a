"""Tensors that wrap others, such as torchao's quantized weights. A graph takes the inner ones."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphopt._torch import is_traceable_wrapper_subclass


def plain_parts(label: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A plain tensor itself, or else those inside it, with labels such as `fc.weight.qdata`."""
    if not is_traceable_wrapper_subclass(tensor):
        yield label, tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from plain_parts(f"{label}.{name}", inner)


def rebuilt(tensor: Tensor, parts: Iterator[Tensor]) -> Tensor:
    """A tensor like this one, around the next of `parts`, which are in the order of plain_parts."""
    if not is_traceable_wrapper_subclass(tensor):
        return next(parts)
    wrapper: Any = tensor
    names, settings = wrapper.__tensor_flatten__()
    old = {name: getattr(wrapper, name) for name in names}
    inner = {name: rebuilt(x, parts) if isinstance(x, Tensor) else x for name, x in old.items()}
    new: Tensor = type(wrapper).__tensor_unflatten__(
        inner, settings, wrapper.shape, wrapper.stride()
    )
    return new


def wrapper_settings(tensor: object) -> list[Any]:
    """All of a wrapper but its plain tensors' values. Empty for anything else."""
    if not is_traceable_wrapper_subclass(tensor):
        return []
    names, settings = tensor.__tensor_flatten__()
    inner = {name: wrapper_settings(getattr(tensor, name)) for name in names}
    return [type(tensor).__name__, settings, inner]
