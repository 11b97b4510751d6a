"""Keeps the error checks of torch.linalg and of one_hot in a traced graph."""

import contextlib
from collections.abc import Iterator

import torch

from graphopt._torch import checking_one_hot, traced_without_token


@contextlib.contextmanager
def tracing_checks_plainly() -> Iterator[None]:
    """They need no effect token, since graphopt keeps each op that has no results."""
    with traced_without_token(torch.ops.aten._linalg_check_errors.default), checking_one_hot():
        yield
