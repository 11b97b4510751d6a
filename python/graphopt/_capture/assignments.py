"""What a traced model assigns to Python objects. Each assignment is repeated, or is a cache."""

import dataclasses
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor, nn

from graphopt._capture.symbols import SYMBOLIC
from graphopt._errors import UnsupportedError
from graphopt._runtime.snapshot import ABSENT, Change, Snapshot
from graphopt._torch import derived_attributes, pytree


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
    key: str | int | None  # if it sets an entry of the attribute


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
                if name in derived_attributes(owner):
                    continue
            appends = isinstance(change.holder, list) and change.old is ABSENT
            has_sizes = any(isinstance(x, SYMBOLIC) for x in pytree.tree_leaves(change.new))
            is_varying = has_sizes or any(map(varies, Snapshot({"": change.new}).tensors))
            is_entry = type(change.holder) is dict and isinstance(change.key, (str, int))
            is_entry &= attribute not in ("_parameters", "_buffers")
            # An entry that depends on no input fills a cache, and may stand for more than itself.
            if change.new is ABSENT or (
                attribute and not appends and not (is_entry and is_varying)
            ):
                where = None
            was_empty = change.old is ABSENT or change.old is None or change.old is False
            if where is None and (is_varying or appends or not was_empty):
                refuse(change.path, "which a compiled library cannot do")
            key = change.key if attribute and not appends else None
            self.all.append(Assignment(change, is_varying, where, name, appends, key))

    @property
    def repeated(self) -> list[Assignment]:
        """The rest fill caches. A flag may say that one is filled, and so is then left out too."""

        def is_plain(each: Assignment) -> bool:
            leaves = pytree.tree_leaves(each.change.new)
            kinds = (bool, int, float, str, type(None), torch.dtype, torch.device)
            return each.module is not None and all(isinstance(x, kinds) for x in leaves)

        has_cache = not all(each.varies or each.appends or is_plain(each) for each in self.all)
        return [each for each in self.all if each.varies or each.appends or not has_cache]
