"""What a traced model assigns to Python objects. Each assignment is repeated, or is a cache."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree

from graphopt._errors import UnsupportedError
from graphopt._snapshot import ABSENT, Change, Snapshot, undo
from graphopt._symbols import SYMBOLIC


def refuse(path: str, why: str) -> NoReturn:
    raise UnsupportedError(
        f"the model changes {path}, {why}; return the value, keep it in a tensor from "
        "register_buffer, or use torch.compile"
    )


@dataclasses.dataclass(frozen=True)
class Assignment:
    change: Change
    varies: bool  # with the inputs, or by chance
    # Where a loaded library can do the same: a module's path and its attribute.
    module: str | None
    name: str
    appends: bool


def _derived_names(module: nn.Module) -> set[str]:
    """The attributes that PyTorch computes from a module's parameters before each use."""
    names = {"_flat_weights", "_flat_weight_refs"} if isinstance(module, nn.RNNBase) else set()
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            names.add(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.add(hook._tensor_name)
    return names


class Assignments:
    """Those of one traced call."""

    def __init__(
        self, model: object, changes: list[Change], varies: Callable[[Tensor], bool]
    ) -> None:
        self.all: list[Assignment] = []
        # The attributes that the call changes, itself or inside, as (id of the module, name).
        self.touched: set[tuple[int, str]] = set()
        modules = model.named_modules() if isinstance(model, nn.Module) and changes else ()
        owners: dict[int, tuple[str, nn.Module, str | None]] = {}
        for path, module in modules:
            owners[id(vars(module))] = path, module, None
            owners |= {id(value): (path, module, name) for name, value in vars(module).items()}
        for change in changes:
            where, owner, attribute = owners.get(id(change.holder), (None, None, None))
            name = attribute or str(change.key)
            if owner is not None:
                self.touched.add((id(owner), name))
                if name in _derived_names(owner):
                    continue
            is_list = isinstance(change.holder, list)
            appends = is_list and change.old is ABSENT
            has_sizes = any(isinstance(x, SYMBOLIC) for x in pytree.tree_leaves(change.new))
            is_varying = has_sizes or any(map(varies, Snapshot({"": change.new}).tensors))
            if change.new is ABSENT or (attribute and not appends):
                where = None
            is_first = not is_list and (change.old is ABSENT or change.old is None)
            if where is None and (is_varying or not is_first):
                refuse(change.path, "which a compiled library cannot do")
            self.all.append(Assignment(change, is_varying, where, name, appends))

    @property
    def repeated(self) -> list[Assignment]:
        """The rest fill caches. A flag may say that one is filled, and so is then left out too."""

        def is_plain(each: Assignment) -> bool:
            leaves = pytree.tree_leaves(each.change.new)
            kinds = (bool, int, float, str, type(None))
            return each.module is not None and all(isinstance(x, kinds) for x in leaves)

        has_cache = not all(each.varies or each.appends or is_plain(each) for each in self.all)
        return [each for each in self.all if each.varies or each.appends or not has_cache]


class _AppendOnly(list[Any]):
    path = ""

    def _refuse(self, *_: object) -> NoReturn:
        refuse(self.path, "and reads that list")

    __len__ = __iter__ = __getitem__ = __contains__ = __reversed__ = _refuse


class Aftermath:
    """The state that a second call would find, with zeros in the place of what was computed."""

    def __init__(self, model: object, first: Assignments) -> None:
        self._model = model
        self._first = first
        self.stand_ins: list[tuple[Tensor, Assignment]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        planted = [self._planted(each) for each in self._first.all]
        for change in planted:
            change.put(change.new)
        try:
            yield
        finally:
            undo(planted[::-1])

    def _planted(self, assignment: Assignment) -> Change:
        change = assignment.change
        if assignment.appends:
            assert isinstance(self._model, nn.Module)
            attributes = vars(self._model.get_submodule(assignment.module or ""))
            guarded = _AppendOnly(change.holder)
            guarded.path = change.path.rpartition(".")[0]
            return Change(guarded.path, attributes, assignment.name, change.holder, guarded)

        def stand_in(value: Any) -> Any:
            if isinstance(value, SYMBOLIC):
                return value.node.hint
            if not isinstance(value, Tensor):
                return value
            sizes = [size if isinstance(size, int) else size.node.hint or 2 for size in value.shape]
            zeros = torch.zeros(sizes, dtype=value.dtype, device="cpu")
            self.stand_ins.append((zeros, assignment))
            return zeros

        has_results = assignment.varies or Snapshot({"": change.new}).tensors
        return dataclasses.replace(
            change, new=pytree.tree_map(stand_in, change.new) if has_results else change.new
        )
