"""graphopt.load: a compiled library as a Python callable."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from graphopt._file_kinds import LIBRARY, open_kind
from graphopt._runtime.callable import Loaded
from graphopt._runtime.library import LibraryFile, open_copy


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Callable[..., Any]:
    """Loads a library that the graphopt CLI wrote, as a callable that autograd differentiates.

    It takes the parameters, the buffers and then the model's own arguments, by position or by
    name. Given `model`, it takes the parameters and buffers from that module at each call.
    Weights that are stored in the library need not be passed, and are its `weights` dict.
    Its `entries` are the entry points by name, and `reset()` restores its stored state.
    It can be copied and pickled; a pickle holds the library itself, and the model.
    """
    advice = "compile a graph with 'graphopt FILE -o LIB.so', and load that"
    with open_kind(Path(path), LIBRARY, "a library that graphopt compiled", advice) as file:
        library = open_copy(file, os.fspath(path), with_weights=True)
    return Loaded(LibraryFile(library, os.fspath(Path(path).absolute())), model)
