"""Traces a module or a function, without Dynamo, into the document of a graph file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from graphopt._capture import writer
from graphopt._capture.absent_devices import tracing_without_devices
from graphopt._capture.cases import Traced, trace_cases
from graphopt._capture.checkpoints import marking_checkpoints
from graphopt._capture.checks import tracing_checks_plainly
from graphopt._capture.effects import UNREGISTERED_STATE
from graphopt._capture.examples import Examples
from graphopt._capture.flat_call import FlatCall
from graphopt._capture.gpu import gpu_among, tracing_for_gpu
from graphopt._capture.keep import checked_keep, tracing_whole
from graphopt._capture.layout_uses import layout_uses
from graphopt._capture.layouts import check_observed_layouts
from graphopt._capture.pair import Pair, split
from graphopt._capture.purpose import Purpose
from graphopt._capture.repetition import check_calls_repeat
from graphopt._capture.size_names import showing_sizes_as
from graphopt._capture.size_one import squeezed_sizes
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

    def trace_with(examples: Examples) -> Traced:
        return _trace(lambda: FlatCall(model, *arguments), examples, dynamic, kept)

    def trace_all(examples: Examples) -> list[Traced]:
        main = trace_with(examples)
        examples.check_names_stayed_symbolic()
        if "backward" in main.written.document and not cases_with_backward:
            return [main]
        return [main, *trace_cases(main, lambda sizes: trace_with(Examples(sizes)))]

    main, *cases = _covering_the_example(trace_all)
    call = main.call
    call.code_run.update(*(case.call.code_run for case in cases))
    document = dict(main.written.document)
    if cases:
        document["cases"] = [case.written.document for case in cases]
    document["metadata"] = {"python": call.convention(main.written.results)}
    if all(each.takes_any_strides for each in (main, *cases)):
        document["metadata"]["any_strides"] = True
    if viewed := set().union(*(each.viewed_by_constants for each in (main, *cases))):
        document["metadata"]["viewed_by_constants"] = sorted(viewed)
    inputs = zip(call.inputs, call.tensors, strict=True)
    return Captured(document, {about.label: x for about, x in inputs if about.role != "argument"})


def _covering_the_example(trace_all: Callable[[Examples], list[Traced]]) -> list[Traced]:
    """A symbolic size of 1 in the example is traced as a larger one, which may not suit."""
    examples, failure = Examples({}), None
    try:
        traces = trace_all(examples)
        if 1 not in examples.given.values() or any(
            each.examples.accepts(examples.given) for each in traces
        ):
            return traces
    except Exception as error:
        if 1 not in examples.given.values():
            raise
        failure = error
    ones = {key: size for key, size in examples.given.items() if size == 1}
    traces = trace_all(Examples(ones))  # which raises what is wrong whatever the sizes
    if names := [key for key in ones if key in examples.named_sizes]:
        raise UnsupportedError(
            f"'{names[0]}' is 1 in the example, where the model behaves differently than at larger "
            "sizes; give a larger example, or leave that dim fixed"
        ) from failure
    return traces


def _trace(
    new_call: Callable[[], FlatCall], examples: Examples, dynamic: Any, kept: Sequence[str]
) -> Traced:
    call = new_call()
    with (
        tracing_whole(kept),
        tracing_checks_plainly(),
        tracing_without_devices(call.tensors),
        tracing_for_gpu(gpu_among(call.tensors)),
        marking_checkpoints(),
        showing_sizes_as(examples.shown_as),
    ):
        fakes = call.fake_inputs(examples, dynamic)
        pair = split(trace(call.run, fakes, call.model, examples), call.torch_calls)
        _check_is_self_contained(pair, call)
        if assignments := call.assignments.all:
            check_calls_repeat(
                new_call(), Examples(examples.instead), dynamic, assignments[0].change.path
            )
    check_observed_layouts(call.torch_calls)
    layouts = layout_uses(call.latest)
    examples.env.exclude_one([*squeezed_sizes(call.torch_calls), *layouts.sizes])
    with showing_sizes_as(examples.shown_as):
        written = writer.write(
            pair,
            call.inputs,
            examples.env,
            keep=kept,
            guarded=True,
            size_names=examples.named_sizes,
            module_calls=call.module_calls,
        )
    return Traced(
        call, examples, written, _viewed_by_constants(pair, call), not layouts.depends_on_inputs
    )


def _constants(pair: Pair) -> list[Tensor]:
    nodes = pair.module.graph.find_nodes(op="get_attr")
    return [x for node in nodes if isinstance(x := getattr(pair.module, node.target), Tensor)]


def _viewed_by_constants(pair: Pair, call: FlatCall) -> set[str]:
    """The graph has a copy of such a view, which no write to the parameter or buffer reaches."""
    storages = {StorageWeakRef(x.untyped_storage()) for x in _constants(pair) if x.numel() > 0}
    return {
        about.label
        for about, x in zip(call.inputs, call.tensors, strict=True)
        if about.role != "argument" and StorageWeakRef(x.untyped_storage()) in storages
    }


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
