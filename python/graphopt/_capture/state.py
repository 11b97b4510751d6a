"""Runs a model on other parameters and buffers, and leaves it as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._errors import UnsupportedError
from graphopt._runtime.snapshot import Change, Snapshot, undo
from graphopt._torch import is_traceable_wrapper_subclass, state_tables


@contextlib.contextmanager
def substituted(
    model: object, state: dict[str, Tensor], arguments: dict[str, Any]
) -> Iterator[tuple[list[Change], dict[str, Any]]]:
    """Yields two containers, which are filled when the block ends: what the model changed in
    Python objects, and the new value of each parameter or buffer that it replaced."""
    changes: list[Change] = []
    replacements: dict[str, Any] = {}
    swaps = _swaps(model, state) if isinstance(model, nn.Module) else []
    for swap in swaps:
        swap.holder[swap.key] = swap.new
    try:
        snapshot = Snapshot({"self": model, **arguments})
        try:
            yield changes, replacements
        finally:
            found = snapshot.changes()
            undo(found)
    finally:
        for swap in swaps:
            swap.holder[swap.key] = swap.old
    names = {(id(swap.holder), swap.key): swap.path for swap in swaps}
    for change in found:
        if name := names.get((id(change.holder), change.key)):
            replacements[name] = change.new
        else:
            changes.append(change)
    for name, new in replacements.items():
        places = {place for place, path in names.items() if path == name}
        if places != {(id(each.holder), each.key) for each in found if each.new is new} & places:
            raise UnsupportedError(
                f"{name} is tied to another parameter or buffer, and the model gives them "
                "different values; give each a tensor of its own"
            )


def _swaps(model: nn.Module, state: dict[str, Tensor]) -> list[Change]:
    """A tensor that is tied, or whose module is used twice, is in `state` by its first name."""
    named = (*model.named_parameters(), *model.named_buffers())
    names = {id(tensor): name for name, tensor in named if name in state}
    tables = (table for module in model.modules() for table in state_tables(module))
    return [
        Change(names[id(tensor)], table, key, tensor, state[names[id(tensor)]])
        for table in tables
        for key, tensor in table.items()
        if id(tensor) in names
    ]


def write_replacements(
    state: dict[str, Tensor], replacements: dict[str, Any], results: list[Any]
) -> list[Any]:
    """A library's state stays where it is. Returns `results`, unaffected by those writes."""
    old = {name: state[name] for name in replacements}
    for name, new in replacements.items():
        if is_traceable_wrapper_subclass(old[name]):
            raise UnsupportedError(f"the model replaces {name}, a {type(old[name]).__name__}")
        if not isinstance(new, Tensor) or (new.shape, new.dtype) != (
            old[name].shape,
            old[name].dtype,
        ):
            raise UnsupportedError(f"the model replaces {name} with another size or dtype")
        if new.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"the model replaces {name} with a tensor that needs a gradient; detach it"
            )

    def apart(value: Any) -> Any:
        is_view = isinstance(value, Tensor) and any(
            value.untyped_storage() is tensor.untyped_storage() for tensor in old.values()
        )
        return value.clone() if is_view else value

    results = [*map(apart, results)]
    with torch.no_grad():
        for name, new in [(name, apart(new)) for name, new in replacements.items()]:
            old[name].copy_(new)
    return results
