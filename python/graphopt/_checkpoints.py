"""Marks the nodes inside torch.utils.checkpoint as Dynamo would, for the compiler to recompute."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback as fx_traceback
from torch.utils import checkpoint

from graphopt._patching import replaced


@contextlib.contextmanager
def marking_checkpoints() -> Iterator[None]:
    numbers = itertools.count()

    def run(
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        use_reentrant: bool | None,
        context_fn: Callable[[], Any],
        **_: object,
    ) -> Any:
        needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        if use_reentrant is not False and not needs_gradient:
            with torch.no_grad():  # as in eager, where the parameters inside then get none
                return function(*args, **kwargs)
        meta = fx_traceback.get_current_meta()
        # An outer checkpoint recomputes what an inner one would save.
        if "recompute" in meta or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        meta.update(recompute=checkpoint.CheckpointPolicy.PREFER_RECOMPUTE)
        meta.update(ac_graph_id=next(numbers))
        context, _ = context_fn()
        if isinstance(context, checkpoint._CachingTorchDispatchMode):  # a selective policy
            context.ac_graph_id = meta["ac_graph_id"]
        try:
            with context:
                return function(*args, **kwargs)
        finally:
            del meta["recompute"], meta["ac_graph_id"]

    with replaced(checkpoint, "_checkpoint_impl", run):
        yield
