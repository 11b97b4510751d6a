"""Ties a loaded library to a model, for as long as the model is the one that was exported."""

import copy
import dis
import functools
import hashlib
import inspect
import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._errors import Error
from graphopt._runtime.snapshot import names_in
from graphopt._runtime.structure import Description
from graphopt._subclasses import plain_parts, wrapper_settings
from graphopt._torch import CHILD_TABLE, HOOK_TABLES, STATE_TABLES, state_tables, version_of

_TABLES = (CHILD_TABLE, *STATE_TABLES)
# A script's classes are in "__main__", but in "__mp_main__" for a process that it spawns.
_NEVER_COMPARED = "__module__"


def _has_modes(module: nn.Module) -> bool:
    """Most of PyTorch's own layers do the same in train() and eval()."""
    classes = type(module).__mro__[: type(module).__mro__.index(nn.Module)]
    if not classes or not all(each.__module__.startswith("torch.nn.") for each in classes):
        return True
    functions = (member for each in classes for member in vars(each).values())
    return any("training" in names_in(f.__code__) for f in functions if hasattr(f, "__code__"))


def checksum(value: Tensor | str) -> str:
    if isinstance(value, str):
        return hashlib.sha256(value.encode(errors="replace")).hexdigest()[:16]
    elements = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    data = elements.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return hashlib.sha256(data.tobytes()).hexdigest()[:16]


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _setting(value: object) -> str | None:
    """A text that changes with the value, for the kinds of value that are checked."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_meta
        return f"a tensor with the checksum {checksum(value)}" if is_plain else None
    if isinstance(value, str) and not value.isidentifier():  # It may be a path or a prompt.
        return f"a text with the checksum {checksum(value)}"
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return f"the function {_name_of(value)}"
    if isinstance(value, (tuple, list)):
        items = [None if isinstance(item, Tensor) else _setting(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    return repr(value) if isinstance(value, (int, float, str, type(None), torch.dtype)) else None


def _hooks_in(table: dict[int, Any]) -> list[str]:
    # transformers installs these at the first call that asks for hidden states. They do nothing in
    # any other call.
    return [name for name in map(_name_of, table.values()) if name != "output_capturing_hook"]


def _facts(module: nn.Module, names: Iterable[str]) -> dict[str, Any]:
    """What a trace of the module depends on, apart from its parameters and buffers."""
    attributes = vars(module)
    facts: dict[str, Any] = {
        name: _setting(attributes.get(name, getattr(type(module), name, None))) for name in names
    }
    facts["__class__"] = type(module).__name__
    facts["forward"] = "forward" in attributes
    facts[CHILD_TABLE] = [name for name, x in attributes[CHILD_TABLE].items() if x is not None]
    for table in STATE_TABLES:
        facts[table] = sorted(name for name, x in attributes[table].items() if x is not None)
        for name, x in attributes[table].items():
            if settings := wrapper_settings(x):  # Such as how a weight is quantized.
                text = re.sub(r" at 0x\w+", "", repr(settings))
                facts[name] = f"a {settings[0]} whose settings have the checksum {checksum(text)}"
    return facts | {hooks: _hooks_in(attributes[hooks]) for hooks in HOOK_TABLES}


def _names_assigned(module: nn.Module, names_read: Container[str]) -> set[str]:
    """The attributes that forward may assign: caches and records, in which equal models differ."""
    classes = type(module).__mro__[: type(module).__mro__.index(nn.Module)]
    members = (item for each in classes for item in vars(each).items())
    methods = (
        method
        for name, method in members
        if name == "forward" or (name in names_read and name != "__init__")
    )
    code = (inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method))
    return set().union(*map(_attributes_stored, code))


@functools.cache
def _attributes_stored(code: CodeType) -> frozenset[str]:
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield from model.named_modules(remove_duplicate=False)


def _ties(model: nn.Module) -> dict[str, str]:
    first: dict[int, str] = {}
    state = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {name: first[id(x)] for name, x in state if first.setdefault(id(x), name) != name}


def describe_model(
    model: nn.Module, code_run: Iterable[CodeType], changing: Container[tuple[int, str]] = ()
) -> Description:
    """`changing` has the attributes that the model itself assigned, as (id of a module, name)."""
    names_read = set().union(*map(names_in, code_run)) - {
        "training",
        "forward",
        *_TABLES,
        *HOOK_TABLES,
    }
    modules = {}
    for path, module in _modules(model):
        defaults = (name for name, x in vars(type(module)).items() if not callable(x))
        named = names_read.intersection([*vars(module), *defaults])
        names = sorted(named - _names_assigned(module, names_read))
        facts = _facts(module, names + (["training"] if not path or _has_modes(module) else []))
        modules[path] = {
            name: fact
            for name, fact in facts.items()
            if fact is not None and (id(module), name) not in changing
        }
    del modules[""]["__class__"]  # Any module may hold the layers.
    return {"modules": modules, "ties": _ties(model)}


def _complaint(path: str, name: str, was: Any, now: Any) -> str:
    subject = f"'{path}'" if path else "the model"
    if name == "training":
        mode = "train" if was == "True" else "eval"
        return f"{subject} was exported in {mode}() mode, but is no longer in it"
    if name in HOOK_TABLES or name in _TABLES:
        return f"{subject} had the {name[1:].replace('_', ' ')} {was} at export, but now has {now}"
    if name == "forward":
        return f"the forward method of {subject} has been replaced since export"
    what = "the class" if name == "__class__" else f"'{name}'"
    return f"{what} of {subject} was {was} at export, but is now {now or 'something else'}"


class Binding:
    """Finds the parameters and buffers `names` in the model, or else in `stored`."""

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        stored: dict[str, Tensor],
        exported: Description,
    ) -> None:
        self.model, self._names, self._stored, self._exported = model, names, stored, exported
        self._lambdas: dict[str, list[object]] = {}  # the hooks without a name, by module
        self._find_state()
        self._is_current: Callable[[], bool] = lambda: False

    def __getstate__(self) -> tuple[Any, ...]:
        return self.model, self._names, self._stored, self._exported, self._lambdas

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        # A model that holds this binding is still empty now, so the first call looks into it.
        self.model, self._names, self._stored, self._exported, self._lambdas = state
        self._is_current = lambda: False

    def state(self) -> list[Tensor]:
        """Raises unless the library computes what the model now would."""
        if not self._is_current():
            self._is_current = lambda: False  # until the check has passed
            self._find_state()
            self._check()
        return self._state

    def found(self) -> dict[str, Tensor]:
        """The state by name, as it was last looked up."""
        return dict(zip(self._names, self._state, strict=True))

    def _find_state(self) -> None:
        self._state = [self._find(name) for name in self._names]

    def _find(self, name: str) -> Tensor:
        owner: Any = self.model
        keys = name.split(".")
        for count, key in enumerate(keys, 1):
            for table in state_tables(owner):
                if (tensor := table.get(key)) is not None and count == len(keys):
                    return tensor  # type: ignore[no-any-return]
                parts = {} if tensor is None else dict(plain_parts(".".join(keys[:count]), tensor))
                if name in parts:
                    return parts[name]
            if (owner := vars(owner)[CHILD_TABLE].get(key)) is None:
                break
        if name in self._stored:
            return self._stored[name]
        raise Error(f"the library needs '{name}', but the model has no such parameter or buffer")

    def _check(self) -> None:
        # Each later call only compares these entries by identity, and these tables by length.
        entries: list[tuple[dict[Any, Any], Any]] = [(self._stored, name) for name in self._stored]
        tables: list[dict[Any, Any]] = []
        for path, module in _modules(self.model):
            recorded = self._exported["modules"].get(path, {})
            attributes = vars(module)
            names = [
                n for n in recorded if n not in (*_TABLES, *HOOK_TABLES, "__class__", "forward")
            ]
            facts = _facts(module, names)
            for name, was in recorded.items():
                if facts[name] != was and name != _NEVER_COMPARED:
                    raise Error(f"{_complaint(path, name, was, facts[name])}; export it again")
            # All lambdas have one name, so they are compared with those that the first call saw.
            hooks = [x for table in HOOK_TABLES for x in attributes[table].values()]
            lambdas = [hook for hook in hooks if _name_of(hook) == "<lambda>"]
            if self._lambdas.setdefault(path, lambdas) != lambdas:
                raise Error(f"a hook of '{path}' has been replaced since export; export it again")
            entries += [(attributes, name) for name in (*names, *_TABLES, "forward")]
            own = [attributes[name] for name in (*_TABLES, *HOOK_TABLES)]
            entries += [(table, key) for table in own for key in table]
            tables += own
            for x in (x for table in state_tables(module) for x in table.values()):
                entries += [(vars(x), key) for key in vars(x)] if wrapper_settings(x) else []
        ties, exported_ties = _ties(self.model), self._exported["ties"]
        for name, other in sorted(ties.items() ^ exported_ties.items()):
            was, now = ("were", "are not") if name in exported_ties else ("were not", "are")
            raise Error(f"'{name}' and '{other}' {was} tied at export, but {now} now")

        holders, keys = [holder for holder, _ in entries], [key for _, key in entries]
        values, lengths = [*map(dict.get, holders, keys)], [*map(len, tables)]
        state = set(map(id, self._state))
        constants = [x for x in values if isinstance(x, Tensor) and id(x) not in state]
        constants = [x for x in constants if not x.is_inference()]
        versions = [*map(version_of, constants)]
        lists = [x for x in values if isinstance(x, list)]
        contents = copy.deepcopy(lists)
        self._is_current = lambda: (
            all(map(operator.is_, map(dict.get, holders, keys), values))
            and [*map(len, tables)] == lengths
            and [*map(version_of, constants)] == versions
            and lists == contents
        )
