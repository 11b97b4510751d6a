"""Replaces parts of PyTorch while a model is traced."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def replaced_entries(table: dict[Any, Any], entries: Mapping[Any, Any]) -> Iterator[None]:
    """Sets each entry, or removes it if its value is None. Others may be added meanwhile."""

    def update(values: Mapping[Any, Any]) -> None:
        for key, value in values.items():
            if value is None:
                table.pop(key, None)
            else:
                table[key] = value

    originals = {key: table.get(key) for key in entries}
    update(entries)
    try:
        yield
    finally:
        update(originals)
