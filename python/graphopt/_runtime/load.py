"""graphopt.load: a compiled library as a Python callable."""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from graphopt._cli import library_folder
from graphopt._errors import Error
from graphopt._file_kinds import LIBRARY, read_kind
from graphopt._files import temporary_folder, temporary_folder_error
from graphopt._native import extension
from graphopt._runtime.callable import Loaded
from graphopt._runtime.cuda import library as cuda

Library = extension.Library | cuda.Library


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Callable[..., Any]:
    """Loads a library that the graphopt CLI wrote, as a callable that autograd differentiates.

    It takes the parameters, the buffers and then the model's own arguments, by position or by
    name. Given `model`, it takes the parameters and buffers from that module at each call.
    Weights that are stored in the library need not be passed, and are its `weights` dict.
    """
    advice = "compile a graph with 'graphopt FILE -o LIB.so', and load that"
    image = read_kind(Path(path), LIBRARY, "a library that graphopt compiled", advice)
    return Loaded(open_library(image, os.fspath(path)), model)


def open_library(image: bytes, name: str) -> Library:
    if not image.startswith(b"\x7fELF") or b"graphopt_entry\0" not in image:
        raise Error(f"cannot load {name}: it is not a library that graphopt compiled")
    # The section headers come last. dlopen would crash on a file that ends early.
    headers, header_size, header_count = struct.unpack_from("=Q10xHH", image.ljust(64), 40)
    if headers + header_size * header_count > len(image):
        raise Error(f"cannot load {name}: the file is truncated")
    # dlopen caches by name and maps the file itself. A private copy lets the original be replaced.
    with temporary_folder() as folder:
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise temporary_folder_error("is mounted noexec, so no library can be loaded from it")
        private = Path(folder, Path(name).name)
        private.write_bytes(image)
        # A bundle's libraries lie beside it.
        if (bundled := Path(name).absolute().with_name("lib")).is_dir():
            Path(folder, "lib").symlink_to(bundled)
        if b"libgraphopt_torch.so\0" in image:
            _load_bridge()
        try:
            if _is_for_gpu(image):
                return cuda.Library(str(private))
            return extension.Library(str(private))
        except (RuntimeError, OSError) as error:
            reason = str(error).removeprefix(f"{private}: ")
            raise Error(f"cannot load {name}: {reason}") from None


def _is_for_gpu(image: bytes) -> bool:
    """By its description, whose quotes could not stand so inside a name."""
    return b'"device":"cuda","arch":' in image


@functools.cache
def _load_bridge() -> None:
    """A library then uses this installation's, wherever the one that compiled it has gone."""
    with contextlib.suppress(Error, OSError):
        ctypes.CDLL(str(library_folder() / "libgraphopt_torch.so"))
