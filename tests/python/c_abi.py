"""The first members of the structs in include/graphopt/abi.h, for tests that look at a plan."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

CPU, CUDA = 1, 2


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


class Plan(ctypes.Structure):
    _fields_ = (
        ("arena_bytes", c_size_t),
        *((name, c_void_p) for name in ("outputs", "tangents", "gradients")),
        ("frozen_bytes", c_size_t),
    )


Error = ctypes.c_char * 1024
_Obtain = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(c_void_p), c_char_p)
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
    )
