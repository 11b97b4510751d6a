"""graphopt.load: a compiled library as a Python callable."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from graphopt._file_kinds import LIBRARY, read_kind
from graphopt._runtime.callable import Loaded
from graphopt._runtime.library import LibraryFile, open_library


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Callable[..., Any]:
    """Loads a library that the graphopt CLI wrote, as a callable that autograd differentiates.

    It takes the parameters, the buffers and then the model's own arguments, by position or by
    name. Given `model`, it takes the parameters and buffers from that module at each call.
    Weights that are stored in the library need not be passed, and are its `weights` dict.
    It can be copied and pickled; a pickle holds the library itself, and the model.
    """
    advice = "compile a graph with 'graphopt FILE -o LIB.so', and load that"
    image = read_kind(Path(path), LIBRARY, "a library that graphopt compiled", advice)
    library = open_library(image, os.fspath(path))
    return Loaded(LibraryFile(library, os.fspath(Path(path).absolute())), model)
