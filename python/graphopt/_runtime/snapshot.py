"""The Python objects that a model can reach, and what has changed in them."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphopt._torch import CHILD_TABLE, STATE_TABLES

ABSENT: Any = type("Absent", (), {})()

# How many objects lie between a module and the furthest that is watched. The hook's closure that
# holds a dict of lists is four away.
_DEEPEST = 5
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SEQUENCES = (list, collections.deque)
_LEAVES = (Tensor, str, bytes, int, float, type(None))


_Memo: Any = type(functools.cache(len))
_LARGEST_ARRAY = 1 << 16  # in elements. A larger one is data, and would be copied for each trace.


class _Opaque(NamedTuple):
    """A kind of object whose state is read and restored as a whole."""

    kind: type
    read: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]


_OPAQUE = (
    # Tracing draws nothing from PyTorch's, so only seeding changes it.
    _Opaque(torch.Generator, torch.Generator.initial_seed, torch.Generator.manual_seed),
    _Opaque(random.Random, random.Random.getstate, random.Random.setstate),
    _Opaque(np.random.RandomState, lambda x: x.get_state(), lambda x, state: x.set_state(state)),
    _Opaque(
        np.random.Generator,
        lambda x: x.bit_generator.state,
        lambda x, state: setattr(x.bit_generator, "state", state),
    ),
    _Opaque(
        np.ndarray,
        lambda x: x if x.size <= _LARGEST_ARRAY and x.dtype != object else None,
        np.copyto,
    ),
    _Opaque(itertools.count, repr, lambda *_: None),
)


def _opaque(value: object) -> _Opaque | None:
    return next((each for each in _OPAQUE if isinstance(value, each.kind)), None)


@dataclasses.dataclass(frozen=True)
class Change:
    """`holder` is anything that `_items` reads."""

    path: str
    holder: Any
    key: Any
    old: Any
    new: Any

    def put(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if opaque := _opaque(holder):
            opaque.restore(holder, pickle.loads(value))
        elif isinstance(holder, _Memo):
            holder.cache_clear()
        elif isinstance(holder, set):
            (holder.discard if value is ABSENT else holder.add)(key)
        elif not isinstance(holder, (dict, *_SEQUENCES)):
            delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
        elif value is ABSENT:
            holder.pop(key) if isinstance(holder, dict) else holder.pop()
        elif isinstance(holder, _SEQUENCES) and key >= len(_items(holder)):
            holder.append(value)
        else:
            holder[key] = value


def _items(holder: Any) -> dict[Any, Any]:
    """Reads a list or a dict as its base class does, whatever a subclass would do."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(list.__iter__(holder) if isinstance(holder, list) else holder))
    if isinstance(holder, set):
        return {item: item for item in holder}
    if opaque := _opaque(holder):
        return {"state": pickle.dumps(opaque.read(holder))}
    if isinstance(holder, _Memo):  # Its entries cannot be read, and may be traced tensors by now.
        return dict.fromkeys(range(holder.cache_info().currsize), True)
    if isinstance(holder, type):
        return {key: item for key, item in vars(holder).items() if not key.startswith("_abc")}
    names = ["cell_contents"] if isinstance(holder, types.CellType) else _slots(holder)
    items = {}
    for name in names:
        with contextlib.suppress(ValueError, AttributeError):  # It is not assigned yet.
            items[name] = getattr(holder, name)
    return items


def _slots(value: object) -> list[str]:
    members = (item for each in type(value).__mro__ for item in vars(each).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_installed(value: Any) -> bool:
    """Whether a function, a class or a module is a library's, whose globals are not watched."""
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
    package = str(name).partition(".")[0]
    is_known = package in ("torch", "graphopt") or package in sys.stdlib_module_names
    return is_known or bool(file and file.startswith(_INSTALLED))


def _holds_state(value: Any) -> bool:
    """Other objects of PyTorch's and Python's own are machinery, such as loggers and ops."""
    stateful = (nn.Module, torch.optim.Optimizer, torch.distributions.Distribution)
    if isinstance(value, (*stateful, types.SimpleNamespace, argparse.Namespace)):
        return True
    package = type(value).__module__.partition(".")[0]
    return (
        package not in ("torch", "graphopt", "_pytest") and package not in sys.stdlib_module_names
    )


class Snapshot:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self._watched: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        seen: dict[int, Any] = {}
        pending = collections.deque((path, root, 0) for path, root in roots.items())
        while pending:
            path, value, depth = pending.popleft()
            if isinstance(value, Tensor):
                self.tensors.append(value)
            depth = 0 if isinstance(value, nn.Module) else depth
            if isinstance(value, _LEAVES) or id(value) in seen or depth > _DEEPEST:
                continue
            seen[id(value)] = value
            pending += ((*child, depth + 1) for child in self._children(path, value))

    def changes(self) -> list[Change]:
        found = []
        for path, holder, before in self._watched.values():
            now = _items(holder)
            for key in {**before, **now}:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                is_same = old is new or (
                    type(old) in (int, float, str, bytes) and repr(old) == repr(new)
                )
                if not is_same and key != "__warningregistry__":
                    found.append(Change(_joined(path, key), holder, key, old, new))
        return found

    def _watch(self, path: str, holder: Any) -> dict[Any, Any]:
        if id(holder) not in self._watched:
            self._watched[id(holder)] = path, holder, _items(holder)
        return self._watched[id(holder)][2]

    def _children(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        def inside(holder: Any) -> Iterator[tuple[str, Any]]:
            items = self._watch(path, holder).items()
            return ((_joined(path, key), item) for key, item in items)

        if isinstance(value, (dict, set, *_SEQUENCES)) or _opaque(value):
            yield from inside(value)
        elif isinstance(value, tuple):
            yield from ((f"{path}.{n}", item) for n, item in enumerate(value))
        elif isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield from ((name, item) for item in self._watch(name, cell).values())
            yield path, value.__defaults__
            if not _is_installed(value):
                yield from inside(vars(value))
                scope = self._watch("", value.__globals__)
                yield from ((name, scope.get(name)) for name in sorted(names_in(value.__code__)))
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            yield from ((path, value.__func__), (path, getattr(value, "__self__", None)))
        elif isinstance(value, _Memo):
            yield from (*inside(value), (path, value.__wrapped__))
        elif isinstance(value, types.ModuleType):
            if not _is_installed(value):
                self._watch(path, vars(value))
        elif isinstance(value, functools.partial):
            yield from ((path, value.func), (path, value.args), (path, value.keywords))
        elif isinstance(value, type):
            if not _is_installed(value):
                yield from inside(value)
                yield from ((base.__name__, base) for base in value.__bases__)
        elif _holds_state(value):
            has_dict = isinstance(getattr(value, "__dict__", None), dict)
            yield from inside(vars(value) if has_dict else value)
            yield type(value).__name__, type(value)


def _joined(path: str, key: Any) -> str:
    if key in (CHILD_TABLE, *STATE_TABLES, "cell_contents"):
        return path
    return f"{path}.{key}" if path else str(key)


def undo(changes: list[Change]) -> None:
    for change in changes:
        change.put(change.old)
