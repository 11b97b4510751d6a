"""Opens the bytes of a compiled library in this process."""

import contextlib
import ctypes
import functools
import os
import struct
from pathlib import Path

from graphopt._cli import library_folder
from graphopt._errors import Error
from graphopt._files import temporary_folder, temporary_folder_error
from graphopt._native import extension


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
            return extension.Library(str(private))
        except RuntimeError as error:
            reason = str(error).removeprefix(f"{private}: ")
            raise Error(f"cannot load {name}: {reason}") from None


@functools.cache
def _load_bridge() -> None:
    """Libraries then use this installation's bridge, not that of the one that compiled them."""
    with contextlib.suppress(Error, OSError):
        ctypes.CDLL(str(library_folder() / "libgraphopt_torch.so"))
