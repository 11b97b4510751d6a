"""Reads safetensors without its package, which few users would otherwise need."""

import json
import struct
from pathlib import Path

import torch
from torch import Tensor

from graphopt._errors import Error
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


def read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Returns its metadata, and its tensors of the dtypes that a graph can have."""
    advice = "write the weights with safetensors.torch.save_file"
    file = bytearray(read_kind(path, SAFETENSORS, "a safetensors file", advice))
    try:
        return _parse(file)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise Error(f"{path} is damaged: {error}\n  help: copy it again in binary mode") from None


def _parse(file: bytearray) -> tuple[dict[str, str], dict[str, Tensor]]:
    header_end = 8 + struct.unpack_from("<Q", file)[0]
    header = json.loads(file[8:header_end])
    metadata = header.pop("__metadata__", None) or {}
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
