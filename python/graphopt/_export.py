"""graphopt.export: traces a module or a function, without Dynamo, into one pair of graphs."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from graphopt import _writer
from graphopt._absent_devices import tracing_without_devices
from graphopt._assignments import Aftermath, refuse
from graphopt._checkpoints import marking_checkpoints
from graphopt._checks import tracing_checks_plainly
from graphopt._effects import UNREGISTERED_STATE
from graphopt._errors import UnsupportedError
from graphopt._examples import Examples
from graphopt._files import write_atomically
from graphopt._flat_call import FlatCall
from graphopt._gpu_capture import gpu_among, tracing_without_vendor_ops
from graphopt._keep import checked_keep, tracing_whole
from graphopt._layouts import check_observed_layouts
from graphopt._pair import Pair, split
from graphopt._snapshot import Snapshot, undo

_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def export(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    path: str | os.PathLike[str],
    dynamic: bool | Sequence[Any] | Mapping[str, Any] = False,
    keep: Iterable[str] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes the forward and backward graphs of `model(*args, **kwargs)` to `path`.

    There is no backward graph if no output needs a gradient. The model is left as it was.

    `dynamic=True` makes every size of the arguments symbolic. A sequence with an entry for each
    argument, or a mapping by argument name, names the symbolic dims: `({0: "batch"}, None)`.
    `keep` names ops that the compiler must not decompose, such as `"aten.gelu"`.
    """
    kept = checked_keep(keep)
    if isinstance(model, torch._dynamo.OptimizedModule):
        model = model._orig_mod
    arguments = (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})
    call, examples = FlatCall(model, *arguments), Examples()
    with (
        tracing_whole(kept),
        tracing_checks_plainly(),
        tracing_without_devices(call.tensors),
        tracing_without_vendor_ops(bool(gpu_among(call.tensors))),
        marking_checkpoints(),
    ):
        pair = split(_trace(call, examples, dynamic), call.torch_calls)
        examples.check_names_stayed_symbolic()
        _check_is_self_contained(pair, call)
        if call.assignments.all:
            _check_second_call(pair, call, FlatCall(model, *arguments), dynamic)
    check_observed_layouts(call.torch_calls)
    written = _writer.write(
        pair, call.inputs, examples.env, keep=kept, guarded=True, size_names=examples.named_sizes
    )
    document = {**written.document, "metadata": {"python": call.convention(written.results)}}
    write_atomically(Path(path), _writer.to_text(document).encode())


class _UnfusedLstm(TorchFunctionMode):
    """The fused LSTM saves a workspace whose size tracing does not know."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not torch.lstm:
            return func(*args, **(kwargs or {}))
        with torch.backends.mkldnn.flags(False, None, None, None):
            return func(*args, **(kwargs or {}))


def _trace(call: FlatCall, examples: Examples, dynamic: Any) -> fx.GraphModule:
    fakes = call.fake_inputs(examples, dynamic)

    class Flat(nn.Module):
        def forward(self, *inputs: Tensor) -> list[Any]:
            with _UnfusedLstm():
                return call.run(inputs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_refusing_changes_in_backward(call.model))
        stack.enter_context(_compiling_state_context())
        # Backward runs outside autocast in eager.
        stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        stack.enter_context(examples.unguarded_convolution_choice())
        try:
            joint = aot_export_joint_with_descriptors(
                stack, Flat(), tuple(fakes), keep_inference_input_mutations=True
            )
        except _DATA_DEPENDENT as error:
            raise UnsupportedError(
                "a size or a branch depends on the values in a tensor, which one graph cannot "
                "express; torch.compile can split the model there"
            ) from error
    module: fx.GraphModule = joint.graph_module
    return module


@contextlib.contextmanager
def _refusing_changes_in_backward(model: object) -> Iterator[None]:
    """Forward's changes are undone by then, so any that is left is a hook's or a Function's."""
    snapshot = Snapshot({"self": model})
    try:
        yield
    finally:
        changes = snapshot.changes()
        undo(changes)
    if changes:
        refuse(changes[0].path, "in backward")


def _constants(pair: Pair) -> list[Tensor]:
    nodes = pair.module.graph.find_nodes(op="get_attr")
    return [x for node in nodes if isinstance(x := getattr(pair.module, node.target), Tensor)]


def _check_second_call(pair: Pair, call: FlatCall, again: FlatCall, dynamic: Any) -> None:
    """One graph serves all calls only if none depends on what an earlier one assigned."""
    aftermath = Aftermath(call.model, call.assignments)
    path = call.assignments.all[0].change.path
    with aftermath.installed():
        try:
            second = split(_trace(again, Examples(), dynamic), again.torch_calls)
        except UnsupportedError:
            raise
        except (RuntimeError, AssertionError) as error:
            refuse(path, f"after which a second call fails ({error})")
    constants = _constants(second)
    read = [by for x, by in aftermath.stand_ins if any(x is constant for constant in constants)]
    rewritten = {each.change.path for each in again.assignments.all}
    for assignment in read:
        if assignment.varies or assignment.change.path in rewritten:
            refuse(assignment.change.path, "and reads it in the next call")
    for name, value in again.assigned_values.items():
        if call.assigned_values.get(name) != value:
            refuse(name, "to another value in each call")
    # A cache that is filled takes the place of the nodes that filled it.
    if len(second.forward.mutations) != len(pair.forward.mutations) or not (
        read or second.module.code == pair.module.code
    ):
        refuse(path, "and then runs differently (if only once, call it before export)")


def _check_is_self_contained(pair: Pair, call: FlatCall) -> None:
    """Refuses what needs more than a graph to behave as in eager."""
    for role in pair.output_roles:
        if not isinstance(role, PlainAOTOutput):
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
