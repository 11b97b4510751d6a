"""The C++ extension. It must match the installed PyTorch, so it is built when first used."""

import functools
import importlib.machinery
import importlib.util
import sys
import sysconfig
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any

from graphopt._cli import run_cli_into
from graphopt._files import memory_file

__all__ = ["extension"]

_NAME = "_graphopt"
_loading = threading.Lock()


@functools.cache
def _load() -> ModuleType:
    # The file stays open: dlopen would take a later one with the same number for this one.
    image = memory_file(_NAME)
    headers = sysconfig.get_path("include")
    run_cli_into(image, ["setup", f"--python-headers={headers}", "--print-extension"])
    loader = importlib.machinery.ExtensionFileLoader(_NAME, f"/proc/self/fd/{image}")
    spec = importlib.machinery.ModuleSpec(_NAME, loader, origin=loader.path)
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


class _LoadedOnFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's globals must not start a build.
            raise AttributeError(name)
        with _loading:
            found = vars(self)[name] = getattr(_load(), name)
        return found


if TYPE_CHECKING:
    import _graphopt as extension
else:
    extension = _LoadedOnFirstUse()
