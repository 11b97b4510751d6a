"""Checks the names of the ops that are to be kept whole."""

from collections.abc import Iterable

import torch
from torch._C import DispatchKey

from graphopt._errors import UnsupportedError


def _overloads(name: str) -> list[torch._ops.OpOverload]:
    namespace, _, rest = name.replace("::", ".").partition(".")
    op, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), op, None) if namespace and op else None
    if packet is None or (overload and overload not in packet.overloads()):
        raise ValueError(f"cannot keep '{name}': there is no such op; write it as 'aten.gelu'")
    return [getattr(packet, each) for each in ([overload] if overload else packet.overloads())]


def _is_implicit(op: torch._ops.OpOverload) -> bool:
    key = DispatchKey.CompositeImplicitAutograd
    if key in op.py_kernels:
        return True
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(op.name(), key) and not has_kernel(op.name(), DispatchKey.CPU))


def checked_keep(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"keep takes a list of names, such as ['{names}']")
    kept = sorted({str(name) for name in names})
    for name in kept:
        traced = [
            op
            for op in _overloads(name)
            if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable
        ]
        if traced and all(map(_is_implicit, traced)):
            raise UnsupportedError(
                f"cannot keep '{name}': PyTorch decomposes it before graphopt sees the graph"
            )
    return kept
