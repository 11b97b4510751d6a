"""Keeps the error checks of torch.linalg in a traced graph."""

from contextlib import AbstractContextManager

import torch

from graphopt._torch import traced_without_token


def tracing_checks_plainly() -> AbstractContextManager[None]:
    """They need no effect token, since graphopt keeps each op that has no results."""
    return traced_without_token(torch.ops.aten._linalg_check_errors.default)
