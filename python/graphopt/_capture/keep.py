"""Keeps ops whole while PyTorch traces."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from graphopt._capture.composites import COMPOSITES, whole_kernels
from graphopt._errors import UnsupportedError
from graphopt._torch import (
    DispatchKey,
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    has_kernel_for,
    python_kernels,
    schema_of,
    suggest_memory_format,
    upsample_compute_output_size,
)

# A Python kernel at either key decomposes its op before any decomposition table applies.
_IMPLICIT = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
# Each of these is traced as one op of nearly the same name, which the compiler keeps in its place.
_RENAMED = (torch.ops.aten.softmax, torch.ops.aten.log_softmax)


def checked_keep(names: Iterable[str]) -> list[str]:
    """Refuses a name that would have no effect."""
    if isinstance(names, str):
        raise TypeError(f"keep takes a list of names, such as ['{names}']")
    kept = sorted({str(name) for name in names})
    for name in kept:
        packet, overloads = _look_up(name)
        traced = [op for op in overloads if has_kernel(op.name()) and not schema_of(op).is_mutable]
        can_be_whole = _is_upsampling(packet) or packet in (*COMPOSITES, *_RENAMED)
        if traced and all(map(_is_implicit, traced)) and not can_be_whole:
            raise UnsupportedError(
                f"cannot keep '{name}': PyTorch decomposes it before graphopt sees the graph"
            )
    return kept


@contextlib.contextmanager
def tracing_whole(names: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for packet in {_look_up(name)[0] for name in names}:
            if _is_upsampling(packet):
                backward = getattr(torch.ops.aten, f"{packet.__name__}_backward").default
                sized = dict.fromkeys(_IMPLICIT, _to_sized(packet.default))
                stack.enter_context(_overridden(packet.default, {}))
                stack.enter_context(_overridden(packet.vec, sized))
                stack.enter_context(_overridden(backward, {DispatchKey.Meta: _gradient_type}))
            elif packet in COMPOSITES:
                kernels = stack.enter_context(whole_kernels(packet.default))
                stack.enter_context(_overridden(packet.default, kernels))
        yield


def _look_up(name: str) -> tuple[OpOverloadPacket, list[OpOverload]]:
    namespace, _, rest = name.replace("::", ".").partition(".")
    op, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), op, None) if namespace and op else None
    if not isinstance(packet, OpOverloadPacket) or overload not in ("", *packet.overloads()):
        raise ValueError(f"cannot keep '{name}': there is no such op; write it as 'aten.gelu'")
    overloads = [overload] if overload else packet.overloads()
    return packet, [getattr(packet, each) for each in overloads]


def _is_implicit(op: OpOverload) -> bool:
    if any(key in op.py_kernels for key in _IMPLICIT):
        return True
    is_composite = has_kernel_for(op.name(), DispatchKey.CompositeImplicitAutograd)
    return bool(is_composite and not has_kernel_for(op.name(), DispatchKey.CPU))


def _is_upsampling(packet: OpOverloadPacket) -> bool:
    return "upsample" in packet.__name__ and "vec" in packet.overloads()


def _to_sized(op: OpOverload) -> Any:
    """Upsampling's `vec` overload in terms of its default one, with symbolic sizes."""

    def upsample(x: Tensor, size: list[int] | None, *rest: Any) -> Any:
        *align_corners, scales = rest
        size = upsample_compute_output_size(x.shape, size, scales)
        return op(x, size, *align_corners, *(scales or ()))

    return upsample


def _gradient_type(tangent: Tensor, _size: list[int], input_size: list[int], *_: Any) -> Tensor:
    """The Meta kernels of upsampling's backward ops mostly take no symbolic sizes."""
    layout = suggest_memory_format(tangent)
    return torch.empty(input_size, dtype=tangent.dtype, device="meta", memory_format=layout)


def _overridden(op: OpOverload, new: dict[DispatchKey, Any]) -> AbstractContextManager[None]:
    """Gives an op new Python kernels, and takes away those that decompose it."""
    return python_kernels(op, dict.fromkeys(_IMPLICIT) | new)
