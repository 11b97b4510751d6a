"""Traces backward on fake tensors of a GPU that this machine lacks.

Autograd's engine asks the device for streams, even for fake tensors. Its nodes do not, so this
calls them in the engine's order.
"""

import contextlib
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import traceback as fx_traceback

from graphopt._errors import UnsupportedError
from graphopt._native import extension
from graphopt._patching import replaced
from graphopt._torch import (
    gradient_types,
    replacing_autograd_engine,
    sequence_number,
    tracing_as_accumulation,
    tracing_without_running_constants,
)


@contextlib.contextmanager
def tracing_without_devices(tensors: Sequence[Tensor]) -> Iterator[None]:
    if not any(tensor.is_cuda for tensor in tensors) or torch.cuda.is_available():
        yield
        return
    extension.allow_fake_cuda_tensors()
    with (
        replacing_autograd_engine(_run_backward),
        replaced(Tensor, "register_hook", _refuse_hook),
        tracing_without_running_constants(),
    ):
        yield


def _refuse_hook(*_: object) -> None:
    raise UnsupportedError("a model with tensor hooks needs its GPU to be captured")


class _Gradients:
    """What has reached each node so far."""

    def __init__(self) -> None:
        self.received: dict[Any, list[Tensor | None]] = {}
        self.queue: list[tuple[int, int, Any]] = []

    def add(self, node: Any, slot: int, gradient: Tensor | None) -> None:
        if node not in self.received:
            self.received[node] = [None] * len(gradient_types(node))
            if any(successor for successor, _ in node.next_functions):
                heapq.heappush(self.queue, (-sequence_number(node), len(self.received), node))
        if gradient is not None:
            earlier = self.received[node][slot]
            with tracing_as_accumulation():
                self.received[node][slot] = gradient if earlier is None else earlier + gradient


def _run_backward(
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    _retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor],
    *_args: object,
    **_kwargs: object,
) -> tuple[Tensor | None, ...]:
    gradients = _Gradients()
    ends = [get_gradient_edge(tensor)[:2] for tensor in inputs]
    starts = [get_gradient_edge(tensor)[:2] for tensor in outputs]
    with torch.set_grad_enabled(create_graph):
        for (node, slot), tangent in zip(starts, tangents, strict=True):
            gradients.add(node, slot, tangent)
        while gradients.queue:
            node = heapq.heappop(gradients.queue)[2]
            edges = [edge for edge in node.next_functions if edge[0]]
            fx_traceback.set_grad_fn_seq_nr(sequence_number(node))
            results = [
                _fitted(gradient, *edge)
                for edge, gradient in zip(edges, _call(node, gradients.received[node]), strict=True)
            ]
            fx_traceback.reset_grad_fn_seq_nr()
            for (successor, slot), gradient in zip(edges, results, strict=True):
                gradients.add(successor, slot, gradient)
    return tuple(
        gradients.received[n][slot] if n in gradients.received else None for n, slot in ends
    )


def _fitted(gradient: Tensor | None, node: Any, slot: int) -> Tensor | None:
    """Undoes broadcasting and promotion."""
    expected = gradient_types(node)[slot]
    return None if gradient is None else gradient.sum_to_size(expected.shape).to(expected.dtype)


def _call(node: Any, given: list[Tensor | None]) -> list[Tensor | None]:
    """The gradients of those operands that need one."""
    needed: Sequence[object]
    if isinstance(node, BackwardCFunction):
        if any(gradient is None for gradient in given):
            raise UnsupportedError("a custom Function with an unused output needs its GPU")
        results, needed = node.apply(*given), node.needs_input_grad
    else:
        results, needed = node(*given), [successor for successor, _ in node.next_functions]
    results = results if isinstance(results, tuple) else (results,)
    return [result for result, is_needed in zip(results, needed, strict=False) if is_needed]
