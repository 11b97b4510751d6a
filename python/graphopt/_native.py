"""The C++ extension. It must match the installed PyTorch, so it is loaded when first used."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["extension"]


class _LoadedOnFirstUse:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("_graphopt"), name)


if TYPE_CHECKING:
    import _graphopt as extension
else:
    extension = _LoadedOnFirstUse()
