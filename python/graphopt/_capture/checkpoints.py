"""Turns torch.utils.checkpoint into marks on traced nodes, and back for a graph run eagerly."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import traceback as fx_traceback
from torch.utils import checkpoint

from graphopt._torch import checkpoint_context_fn, number_selective_checkpoint, replacing_checkpoint


@contextlib.contextmanager
def marking_checkpoints() -> Iterator[None]:
    """Marks the nodes of a checkpointed call as Dynamo would, for the compiler to recompute."""
    numbers = itertools.count()

    def run(
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        use_reentrant: bool,
        context_fn: Callable[[], Any],
    ) -> Any:
        needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        if use_reentrant and not needs_gradient:
            with torch.no_grad():  # as in eager, where the parameters inside then get none
                return function(*args, **kwargs)
        meta = fx_traceback.get_current_meta()
        # An outer checkpoint recomputes what an inner one would save.
        if "recompute" in meta or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        meta.update(recompute=checkpoint.CheckpointPolicy.PREFER_RECOMPUTE)
        meta.update(ac_graph_id=next(numbers))
        context, _ = context_fn()
        number_selective_checkpoint(context, meta["ac_graph_id"])
        try:
            with context:
                return function(*args, **kwargs)
        finally:
            del meta["recompute"], meta["ac_graph_id"]

    with replacing_checkpoint(run):
        yield


def _checkpointed(region: fx.GraphModule, *args: Any, **settings: Any) -> Any:
    if context_fn := checkpoint_context_fn(region):
        settings["context_fn"] = context_fn
    # Dynamo passes the region's buffers too, and a checkpoint's arguments may not be written.
    places = [n for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]

    def run(*differentiable: Tensor) -> Any:
        given = dict(zip(places, differentiable, strict=True))
        return region(*(given.get(n, x) for n, x in enumerate(args)))

    return checkpoint.checkpoint(run, *(args[n] for n in places), **settings)


def eagerly(module: fx.GraphModule) -> Callable[..., Any]:
    """Runs one of Dynamo's graphs, whose own form of checkpoint would draw anew in backward."""
    for graph in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        marker = torch.ops.higher_order.tag_activation_checkpoint
        if nodes := [node for node in graph.graph.nodes if node.target is marker]:
            for node in nodes:
                node.target = _checkpointed
            graph.recompile()
    return module.forward
