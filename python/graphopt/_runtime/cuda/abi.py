"""include/graphopt/abi.h, for ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import torch

CPU, CUDA = 1, 2
BAD_INDEX = 2
PARAMETER, BUFFER, INTEGER, SAVED, MUTATED, MUTATED_IN_BACKWARD = (1 << bit for bit in range(6))
OWN_STORAGE, INPUT_STORAGE, OUTPUT_STORAGE = range(3)

_BY_CODE = {
    0: (torch.int8, torch.int16, torch.int32, torch.int64),
    1: (torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    2: (torch.float16, torch.float32, torch.float64),
    4: (torch.bfloat16,),
    5: (torch.complex32, torch.complex64, torch.complex128),
    6: (torch.bool,),
    10: (torch.float8_e4m3fn,),
    12: (torch.float8_e5m2,),
}
# A DLDataType's code, bits and lanes, as one number.
DTYPES = {
    code | dtype.itemsize * 8 << 8 | 1 << 16: dtype
    for code, dtypes in _BY_CODE.items()
    for dtype in dtypes
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("dtype", c_uint32),
        ("rank", c_int32),
        ("example_shape", POINTER(c_int64)),
        ("example_strides", POINTER(c_int64)),
        ("flags", c_uint32),
        ("of", c_int32),
    )


class Layout(ctypes.Structure):
    _fields_ = (
        ("tensor", Tensor),
        ("storage", c_int32),
        ("owner", c_int32),
        ("storage_bytes", c_size_t),
    )


class Plan(ctypes.Structure):
    _fields_ = (
        ("arena_bytes", c_size_t),
        *((name, POINTER(Layout)) for name in ("outputs", "tangents", "gradients")),
        ("frozen_bytes", c_size_t),
        ("gradient_offsets", c_void_p),
        ("record_bytes", c_size_t),
    )


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("inputs", "outputs", "tangents", "gradients", "arena")),
        ("seed", c_uint64),
        *((name, c_void_p) for name in ("frozen", "stream", "record", "device_seed")),
    )


Error = ctypes.c_char * 1024
_Obtain = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(c_void_p), c_char_p)
_Run = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(Call), c_char_p)
_KINDS = ("input", "output", "tangent", "gradient")


class Library(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        *((f"{kind}_count", c_int32) for kind in _KINDS),
        *((f"{kind}s", POINTER(Port)) for kind in _KINDS),
        *((name, c_int32) for name in ("has_backward", "forward_is_random", "backward_is_random")),
        ("description", c_char_p),
        ("prepare", _Obtain),
        ("resume", _Obtain),
        ("release", ctypes.CFUNCTYPE(None, c_void_p)),
        *((name, _Run) for name in ("forward", "backward", "freeze")),
        ("has_late_sizes", c_int32),
        ("weights", POINTER(c_void_p)),
        ("device_type", c_int32),
        ("synchronize", _Run),
    )
