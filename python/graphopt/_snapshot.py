"""The Python objects that a model can reach, and what has changed in them."""

import collections
import dataclasses
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

ABSENT: Any = type("Absent", (), {})()

# How many objects lie between a module and the furthest that is watched. The hook's closure that
# holds a dict of lists is four away.
_DEEPEST = 5
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SEQUENCES = (list, collections.deque)
_LEAVES = (Tensor, str, bytes, int, float, type(None), types.ModuleType)


@dataclasses.dataclass(frozen=True)
class Change:
    """`holder` is a dict, a list, a set, a class, a closure's cell or a torch.Generator."""

    path: str
    holder: Any
    key: Any
    old: Any
    new: Any

    def put(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if isinstance(holder, torch.Generator):
            holder.manual_seed(value)
        elif isinstance(holder, set):
            (holder.discard if value is ABSENT else holder.add)(key)
        elif isinstance(holder, (type, types.CellType)):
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
    if isinstance(holder, torch.Generator):  # Tracing draws nothing, so only seeding changes it.
        return {"seed": holder.initial_seed()}
    if isinstance(holder, type):
        return {key: item for key, item in vars(holder).items() if not key.startswith("_abc")}
    try:
        return {"cell_contents": holder.cell_contents}
    except ValueError:  # The variable is not assigned yet.
        return {}


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_installed(value: Any) -> bool:
    """Whether a function or a class is a library's. Its globals are then not the model's state."""
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
    return file.startswith(_INSTALLED) if file else value.__module__ in sys.stdlib_module_names


def _holds_state(value: Any) -> bool:
    if isinstance(value, (nn.Module, torch.optim.Optimizer, types.SimpleNamespace)):
        return True
    package = type(value).__module__.partition(".")[0]
    is_machinery = package in ("torch", "graphopt", "_pytest") or package in sys.stdlib_module_names
    return not is_machinery and isinstance(getattr(value, "__dict__", None), dict)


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
                is_same = old is new or (type(old) in (int, float, str) and repr(old) == repr(new))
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

        if isinstance(value, (dict, set, torch.Generator, *_SEQUENCES)):
            yield from inside(value)
        elif isinstance(value, tuple):
            yield from ((f"{path}.{n}", item) for n, item in enumerate(value))
        elif isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield from ((name, item) for item in self._watch(name, cell).values())
            yield path, value.__defaults__
            if not _is_installed(value):
                scope = self._watch("", value.__globals__)
                yield from ((name, scope.get(name)) for name in sorted(names_in(value.__code__)))
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            yield from ((path, value.__func__), (path, getattr(value, "__self__", None)))
        elif isinstance(value, functools.partial):
            yield from ((path, value.func), (path, value.args), (path, value.keywords))
        elif isinstance(value, type):
            if not _is_installed(value):
                yield from inside(value)
                yield from ((base.__name__, base) for base in value.__bases__)
        elif _holds_state(value):
            yield from inside(vars(value))
            yield type(value).__name__, type(value)


def _joined(path: str, key: Any) -> str:
    if key in ("_modules", "_parameters", "_buffers", "cell_contents"):
        return path
    return f"{path}.{key}" if path else str(key)


def undo(changes: list[Change]) -> None:
    for change in changes:
        change.put(change.old)
