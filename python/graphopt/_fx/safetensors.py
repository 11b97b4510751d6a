"""Reads and writes safetensors without its package, which few users would otherwise need."""

import json
import mmap
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from graphopt._errors import Error, UnsupportedError
from graphopt._file_kinds import SAFETENSORS, read_kind

_DTYPES = {
    "BOOL": torch.bool,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_ALIGNMENT = 8


def read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Returns its metadata, and its tensors of the dtypes that a graph can have."""
    advice = "write the weights with safetensors.torch.save_file"
    file = _mapped(path) or bytearray(read_kind(path, SAFETENSORS, "a safetensors file", advice))
    try:
        return _parse(file)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise Error(f"{path} is damaged: {error}\n  help: copy it again in binary mode") from None


def _mapped(path: Path) -> mmap.mmap | None:
    """None unless it is a regular file that starts as it should."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        fits = SAFETENSORS.match(file.peek())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if fits else None


def _parse(file: bytearray | mmap.mmap) -> tuple[dict[str, str], dict[str, Tensor]]:
    header_end = 8 + struct.unpack_from("<Q", file)[0]
    header = json.loads(file[8:header_end])
    metadata = header.pop(_METADATA, None) or {}
    covered = 0
    for (start, end), name in sorted((entry["data_offsets"], n) for n, entry in header.items()):
        if not covered == start <= end:
            raise ValueError(f"'{name}' has bytes {start} to {end}, but should start at {covered}")
        covered = end
    data = torch.frombuffer(file, dtype=torch.uint8)[header_end:]
    if covered != len(data):
        raise ValueError(f"its header describes {covered} bytes of tensors, but {len(data)} follow")
    tensors = {}
    for name, entry in header.items():
        if dtype := _DTYPES.get(entry["dtype"]):
            elements = data[slice(*entry["data_offsets"])].clone()
            tensors[name] = elements.view(dtype).view(entry["shape"])
    return metadata, tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Reads only the header. The result is empty if that is not one of a safetensors file."""
    with path.open("rb") as file:
        if not SAFETENSORS.match(file.peek()):
            return {}
        length = int.from_bytes(file.read(8), "little")
        try:
            return dict(json.loads(file.read(min(length, path.stat().st_size)))[_METADATA])
        except (KeyError, TypeError, ValueError):
            return {}


def header_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """The start of a file, which `contents_of` completes."""
    header: dict[str, object] = {_METADATA: dict(metadata)}
    end = 0
    for name, tensor in _in_file_order(tensors):
        if tensor.dtype not in _DTYPE_NAMES:
            raise UnsupportedError(f"'{name}' is {tensor.dtype}, which safetensors cannot hold")
        if tensor.is_meta or tensor.untyped_storage().device.type == "meta":
            raise Error(f"'{name}' has no values to store, since it is a meta or fake tensor")
        start, end = end, end + tensor.nbytes
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": [*tensor.shape], "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text


def contents_of(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    """One tensor at a time. Each is copied only if it is not row-major and on the CPU."""
    for _, tensor in _in_file_order(tensors):
        if tensor.numel() > 0:
            plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
            yield plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data


def _in_file_order(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """The format allows no gaps, so tensors stay aligned only if the widest elements come first."""
    return sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
