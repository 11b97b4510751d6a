"""Has AOTAutograd trace a function of flat tensors, without Dynamo."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from graphopt._capture.assignments import refuse
from graphopt._capture.examples import Examples
from graphopt._errors import UnsupportedError
from graphopt._runtime.snapshot import Snapshot, undo
from graphopt._torch import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    aot_export_joint_with_descriptors,
    exporting,
)

_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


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


def trace(
    function: Callable[[Sequence[Tensor]], list[Any]],
    fakes: Sequence[Tensor],
    model: object,
    examples: Examples,
) -> fx.GraphModule:
    """Gives the joint graph of `function`, which runs `model`."""

    class Flat(nn.Module):
        def forward(self, *inputs: Tensor) -> list[Any]:
            with _UnfusedLstm():
                return function(inputs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_refusing_changes_in_backward(model))
        stack.enter_context(exporting())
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
