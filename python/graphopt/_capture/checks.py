"""Keeps the error checks of torch.linalg in a traced graph."""

import contextlib
from collections.abc import Iterator

import torch
from torch._higher_order_ops.effects import _get_effect, _register_effectful_op
from torch.fx.node import _side_effectful_functions


@contextlib.contextmanager
def tracing_checks_plainly() -> Iterator[None]:
    """PyTorch would thread a token through them. An op without results is kept anyway."""
    check = torch.ops.aten._linalg_check_errors.default
    with contextlib.ExitStack() as stack:
        stack.callback(_register_effectful_op, check, _get_effect(check))
        _register_effectful_op(check, None)
        if check not in _side_effectful_functions:
            stack.callback(_side_effectful_functions.discard, check)
            _side_effectful_functions.add(check)
        yield
