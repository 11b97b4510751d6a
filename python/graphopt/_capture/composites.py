"""Traces as one node an op that PyTorch defines only in terms of others."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graphopt._torch import (
    DispatchKey,
    Kernel,
    OpOverload,
    disable_autocast,
    dispatch_below_autograd,
    fake_kernel,
    native_kernel,
    schema_of,
)

aten = torch.ops.aten

COMPOSITES = (
    aten.layer_norm,
    aten.linear,
    aten.matmul,
    aten.rms_norm,
    aten.scaled_dot_product_attention,
)


@contextlib.contextmanager
def whole_kernels(op: OpOverload) -> Iterator[dict[DispatchKey, Kernel]]:
    """Python kernels under which no layer of tracing decomposes `op`."""
    key = DispatchKey.CompositeImplicitAutograd
    pieces = op.py_kernels.get(key) or native_kernel(op, key)

    def has_dropout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        names = (argument.name for argument in schema_of(op).arguments)
        return bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if has_dropout(args, kwargs):
            # Backward needs the mask, which the whole op does not return.
            warnings.warn(f"graphopt cannot keep {op} whole with dropout", stacklevel=1)
            return pieces(*args, **kwargs)
        whole = functools.partial(op, **kwargs)
        return _Whole.apply(whole, functools.partial(pieces, **kwargs), *args)

    def fake(mode: Any, _op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return pieces(*args, **kwargs)

    with fake_kernel(op, fake):
        yield {
            DispatchKey.AutogradCPU: differentiated,
            DispatchKey.AutogradCUDA: differentiated,
            DispatchKey.CPU: pieces,
            DispatchKey.CUDA: pieces,
            key: lambda *_args, **_kwargs: NotImplemented,
        }


class _Whole(torch.autograd.Function):
    """Backward differentiates the pieces. Those that no gradient needs are dead code."""

    @staticmethod
    def forward(ctx: Any, whole: Kernel, pieces: Kernel, *args: Any) -> Any:
        ctx.pieces = pieces
        ctx.args = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        with dispatch_below_autograd():
            return whole(*args)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        args = [
            arg if tensor is None else tensor.detach().requires_grad_(needed)
            for arg, tensor, needed in zip(ctx.args, ctx.saved_tensors, needs, strict=True)
        ]
        wanted = [arg for arg, needed in zip(args, needs, strict=True) if needed]
        # Autocast has cast the arguments already.
        with torch.enable_grad(), disable_autocast():
            gradients = iter(torch.autograd.grad(ctx.pieces(*args), wanted, tangents))
        return None, None, *(next(gradients) if needed else None for needed in needs)
