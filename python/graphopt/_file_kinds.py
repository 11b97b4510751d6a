"""Tells what a file is by its first bytes. src/support/file_kinds.cpp knows the same kinds."""

import re
from pathlib import Path

from graphopt._errors import Error

SAFETENSORS = "a safetensors file of bare weights"
LIBRARY = "a compiled library"

# A pattern, what it shows, and any advice that suits that kind wherever it turns up.
_KINDS = (
    (rb"\Z", "empty", "make or fetch it again"),
    (rb"....\0\0\0\0\{", SAFETENSORS, None),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the file itself with 'git lfs pull'"),
    (rb"(?i)<(!doctype )?html", "a web page", "download the file, not the page that shows it"),
    (rb"\{", "JSON", None),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed file", "decompress it first"),
    (rb"PK\x03\x04", "a zip archive, such as torch.save or torch.export.save writes", None),
    (rb"\x80", "a pickle, such as torch.save writes", None),
    (rb"GGUF|\x89HDF|\x93NUMPY", "a GGUF, HDF5 or NumPy file of bare weights", None),
    (rb"\x7fELF", LIBRARY, None),
    (rb"\x08[\0-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", None),
)


def read_kind(path: Path, kind: str, expected: str, advice: str) -> bytes:
    """Returns the file's bytes, unless it is known to be of another kind than `kind`."""
    if path.is_dir():
        raise Error(f"cannot load {path}: it is a folder, not {expected}\n  help: {advice}")
    with path.open("rb") as file:
        start = file.peek()
        for pattern, found, own_advice in _KINDS:
            if not re.match(pattern, start, re.DOTALL):
                continue
            if found == kind:
                break
            message = f"cannot load {path}: it is {found}, not {expected}"
            raise Error(f"{message}\n  help: {own_advice or advice}")
        return file.read()
