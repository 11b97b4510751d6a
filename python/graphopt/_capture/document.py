"""Traces a module or a function, without Dynamo, into the document of a graph file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt._capture import writer
from graphopt._capture.absent_devices import tracing_without_devices
from graphopt._capture.checkpoints import marking_checkpoints
from graphopt._capture.checks import tracing_checks_plainly
from graphopt._capture.effects import UNREGISTERED_STATE
from graphopt._capture.examples import Examples
from graphopt._capture.flat_call import FlatCall
from graphopt._capture.gpu import gpu_among, tracing_for_gpu
from graphopt._capture.keep import checked_keep, tracing_whole
from graphopt._capture.layouts import check_observed_layouts
from graphopt._capture.pair import Pair, split
from graphopt._capture.purpose import Purpose
from graphopt._capture.repetition import check_calls_repeat
from graphopt._capture.size_names import showing_sizes_as
from graphopt._capture.tracing import trace
from graphopt._errors import UnsupportedError
from graphopt._runtime.snapshot import Snapshot
from graphopt._torch import descriptors, uncompiled


@dataclass
class Captured:
    document: dict[str, Any]
    state: dict[str, Tensor]  # the value of each input that is not an argument, by its label


def capture(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None,
    dynamic: bool | Sequence[Any] | Mapping[str, Any],
    keep: Iterable[str],
    *,
    method: str | None = None,
    cases_with_backward: bool = False,
    purpose: Purpose | None = None,
) -> Captured:
    """`method` names what to trace in place of `forward`.

    `cases_with_backward` asks for the graphs for sizes of 1 even if the model has a backward.
    """
    kept = checked_keep(keep)
    model = uncompiled(model)
    positional = (args,) if isinstance(args, Tensor) else tuple(args)
    arguments = positional, dict(kwargs or {}), method, purpose
    call, examples = FlatCall(model, *arguments), Examples()
    with (
        tracing_whole(kept),
        tracing_checks_plainly(),
        tracing_without_devices(call.tensors),
        tracing_for_gpu(gpu_among(call.tensors)),
        marking_checkpoints(),
        showing_sizes_as(examples.shown_as),
    ):
        fakes = call.fake_inputs(examples, dynamic)
        pair = split(trace(call.run, fakes, model, examples), call.torch_calls)
        examples.check_names_stayed_symbolic()
        _check_is_self_contained(pair, call)
        if assignments := call.assignments.all:
            check_calls_repeat(FlatCall(model, *arguments), dynamic, assignments[0].change.path)
    check_observed_layouts(call.torch_calls)
    with showing_sizes_as(examples.shown_as):
        names = examples.named_sizes
        written = writer.write(
            pair,
            call.inputs,
            examples.env,
            keep=kept,
            guarded=True,
            size_names=names,
            module_calls=call.module_calls,
        )
    document = {**written.document, "metadata": {"python": call.convention(written.results)}}
    inputs = zip(call.inputs, call.tensors, strict=True)
    return Captured(document, {about.label: x for about, x in inputs if about.role != "argument"})


def _constants(pair: Pair) -> list[Tensor]:
    nodes = pair.module.graph.find_nodes(op="get_attr")
    return [x for node in nodes if isinstance(x := getattr(pair.module, node.target), Tensor)]


def _check_is_self_contained(pair: Pair, call: FlatCall) -> None:
    """Refuses what needs more than a graph to behave as in eager."""
    for role in pair.output_roles:
        if not isinstance(role, descriptors.PlainAOTOutput):
            raise UnsupportedError(
                "the model changes an input's shape in place, or writes to it in a way that needs "
                "a gradient; work on a clone, write under no_grad, or use torch.compile"
            )
    replaced = Snapshot({"": [each.change.old for each in call.assignments.all]}).tensors
    for constant in _constants(pair):
        if any(constant is tensor for tensor in replaced):
            raise UnsupportedError(UNREGISTERED_STATE)
        if constant.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"a tensor of shape {list(constant.shape)} needs a gradient, but is neither an "
                "argument nor a parameter of the model; pass it in, or export under no_grad"
            )
    mutated = {pair.inputs.index(node) for node in pair.forward.mutations}
    for first, second in call.overlapping:
        if mutated & {first, second}:
            raise UnsupportedError(
                f"{call.inputs[first].label} and {call.inputs[second].label} share memory, and "
                "the model writes to one of them"
            )
