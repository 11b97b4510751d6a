"""Opens the bytes of a compiled library in this process."""

import contextlib
import ctypes
import functools
import io
import json
import os
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

from graphopt._cli import library_folder
from graphopt._errors import Error
from graphopt._files import temporary_folder, temporary_folder_error
from graphopt._native import extension

# The names of the symbols and the libraries that it needs come before all code and weights.
_NAMES_END = 4 << 20


class LibraryFile:
    """An open library that can be copied and pickled. `path` only finds a bundle's lib folder."""

    def __init__(self, library: "extension.Library", path: str) -> None:
        self.library, self.path = library, path

    def __deepcopy__(self, _memo: object) -> "LibraryFile":
        return LibraryFile(self.library.copy(), self.path)

    def __getstate__(self) -> tuple[bytes, str]:
        return self.library.image(), self.path

    def __setstate__(self, state: tuple[bytes, str]) -> None:
        image, self.path = state
        self.library = open_library(image, self.path)


def open_library(image: bytes, name: str) -> "extension.Library":
    return open_copy(io.BytesIO(image), name)


def open_copy(file: BinaryIO, name: str, with_weights: bool = False) -> "extension.Library":
    """`with_weights` takes those that lie beside the library too, if that is where it has them."""
    # dlopen caches by name and maps the file itself. A private copy lets the original be replaced.
    with temporary_folder() as folder:
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise temporary_folder_error("is mounted noexec, so no library can be loaded from it")
        private = Path(folder, Path(name).name)
        start = file.read(_NAMES_END)
        with private.open("wb") as copy:
            copy.write(start)
            shutil.copyfileobj(file, copy, _NAMES_END)
        _check_is_library(start, private.stat().st_size, name)
        # A bundle's libraries lie beside it.
        if (bundled := Path(name).absolute().with_name("lib")).is_dir():
            Path(folder, "lib").symlink_to(bundled)
        if b"libgraphopt_torch.so\0" in start:
            _load_bridge()
        try:
            library = extension.Library(str(private))
            if with_weights and json.loads(library.description).get("weights_beside"):
                _copy_weights(Path(name), private)
                library.open_weights_beside()
        except RuntimeError as error:
            reason = (
                str(error).removeprefix(f"{private}: ").replace(str(folder), str(Path(name).parent))
            )
            raise Error(f"cannot load {name}: {reason}") from None
        return library


def _check_is_library(start: bytes, size: int, name: str) -> None:
    if not start.startswith(b"\x7fELF") or b"graphopt_entry\0" not in start:
        raise Error(f"cannot load {name}: it is not a library that graphopt compiled")
    # The section headers come last. dlopen would crash on a file that ends early.
    headers, header_size, header_count = struct.unpack_from("=Q10xHH", start.ljust(64), 40)
    if headers + header_size * header_count > size:
        raise Error(f"cannot load {name}: the file is truncated")


def _copy_weights(library: Path, private: Path) -> None:
    if not (weights := library.resolve().with_suffix(".safetensors")).is_file():
        raise Error(
            f"its weights belong in {weights}, which is missing\n"
            "  help: keep the two files together"
        )
    shutil.copyfile(weights, private.with_suffix(".safetensors"))


@functools.cache
def _load_bridge() -> None:
    """Libraries then use this installation's bridge, not that of the one that compiled them."""
    with contextlib.suppress(Error, OSError):
        ctypes.CDLL(str(library_folder() / "libgraphopt_torch.so"))
