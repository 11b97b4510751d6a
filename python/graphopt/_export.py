"""graphopt.export: traces a module or a function, without Dynamo, into one pair of graphs."""

import contextlib
import copy
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses import fake_tensor
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from graphopt import _structure, _writer
from graphopt._absent_devices import tracing_without_devices
from graphopt._checks import tracing_checks_plainly
from graphopt._errors import UnsupportedError
from graphopt._examples import Examples, request_at, requested_dims
from graphopt._files import write_atomically
from graphopt._gpu_capture import gpu_among, tracing_without_vendor_ops
from graphopt._keep import checked_keep, tracing_whole
from graphopt._origins import OriginRecorder
from graphopt._pair import Pair, split
from graphopt._state import UNREGISTERED_STATE, substituted
from graphopt._structure import Description
from graphopt._symbols import SYMBOLIC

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
    call = _Call(model, (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))
    examples = Examples()
    with (
        tracing_whole(kept),
        tracing_checks_plainly(),
        tracing_without_devices(call.tensors),
        tracing_without_vendor_ops(bool(gpu_among(call.tensors))),
    ):
        pair = split(_trace(call, examples, dynamic))
    examples.check_names_stayed_symbolic()
    _check_is_self_contained(pair, call)
    written = _writer.write(
        pair, call.inputs, examples.env, keep=kept, guarded=True, size_names=examples.named_sizes
    )
    document = {**written.document, "metadata": {"python": call.convention(written.results)}}
    write_atomically(Path(path), _writer.to_text(document).encode())


def _argument_names(model: Callable[..., Any], count: int, taken: Iterable[str]) -> list[str]:
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        parameters = list(signature.parameters.values())
    except ValueError:  # a builtin
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    spare = (f"arg{n}" for n in range(len(names), 2**31) if f"arg{n}" not in taken)
    return [names[n] if n < len(names) else next(spare) for n in range(count)]


class _Call:
    """A model and its arguments, as a function from flat tensors to flat results."""

    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.model = model
        self.inputs: list[_writer.Input] = []
        self.tensors: list[Tensor] = []
        self.replaced: list[Tensor] = []
        self._storages: dict[StorageWeakRef, int] = {}
        if isinstance(model, nn.Module):
            for name, parameter in model.named_parameters():
                self._add_input(parameter, name, "parameter")
            for name, buffer in model.named_buffers():
                self._add_input(buffer, name, "buffer")
        self._state_count = len(self.inputs)
        self._args, self._kwargs = args, kwargs
        named = [
            *zip(_argument_names(model, len(args), kwargs), args, strict=True),
            *kwargs.items(),
        ]
        self._arguments = {
            name: _structure.map_leaves(value, name, self._describe_argument)
            for name, value in named
        }
        self._result: Description = {}

    def fake_inputs(self, examples: Examples, dynamic: Any) -> list[Tensor]:
        if isinstance(dynamic, Sequence):
            if len(dynamic) > len(self._arguments):
                raise ValueError(
                    f"dynamic has more entries than the {len(self._arguments)} arguments"
                )
            dynamic = dict(zip(self._arguments, dynamic, strict=False))
        if isinstance(dynamic, Mapping) and (unknown := dynamic.keys() - self._arguments.keys()):
            raise ValueError(f"dynamic names {unknown}, but the arguments are {[*self._arguments]}")
        fakes = []
        for tensor, about in zip(self.tensors, self.inputs, strict=True):
            request = about.role == "argument" and request_at(dynamic, about.label.split("."))
            dims = requested_dims(request, tensor, about.label)
            fakes.append(examples.fake(tensor, dims, about.label))
        return fakes

    def run(self, inputs: Sequence[Tensor]) -> list[Any]:
        count = self._state_count
        state = {about.label: x for about, x in zip(self.inputs[:count], inputs, strict=False)}
        remaining = iter(inputs[count:])
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda _: next(remaining), (self._args, self._kwargs)
        )
        with substituted(self.model, state, self.replaced), fx_traceback.preserve_node_meta():
            meta = fx_traceback.get_current_meta()
            try:
                with OriginRecorder(self.model):
                    result = self.model(*args, **kwargs)
            finally:
                for key in ("nn_module_stack", "source_fn_stack", "stack_trace"):
                    meta.pop(key, None)

        outputs: list[Any] = []

        def describe(value: Any, path: str) -> Description:
            if not isinstance(value, (Tensor, *SYMBOLIC)):
                return {"constant": _structure.literal(value, path)}
            outputs.append(value)
            return {"output": len(outputs) - 1}

        self._result = _structure.map_leaves(result, "result", describe)
        return _separately_differentiable(outputs, inputs)

    def convention(self, results: list[Description]) -> Description:
        result = copy.deepcopy(self._result)
        for leaf in _structure.leaves(result):
            if "output" in leaf:
                leaf.update(results[leaf.pop("output")])
        convention = {
            "arguments": [{"name": name, **value} for name, value in self._arguments.items()],
            "result": result,
            "frozen": [n for n, tensor in enumerate(self.tensors) if not tensor.requires_grad],
        }
        if isinstance(self.model, nn.Module):
            return {**convention, "training": self.model.training}
        return convention

    def _describe_argument(self, value: Any, path: str) -> Description:
        if not isinstance(value, Tensor):
            return {"constant": _structure.literal(value, path)}
        self._add_input(value, path, "argument")
        return {"tensor": len(self.inputs) - 1}

    def _add_input(self, tensor: Tensor, label: str, role: str) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{label} is not initialized yet; run the model once before export")
        index = first = len(self.inputs)
        if tensor.layout is torch.strided and tensor.numel() > 0:
            first = self._storages.setdefault(StorageWeakRef(tensor.untyped_storage()), index)
        self.inputs.append(_writer.Input(label, role, None if first == index else first))
        self.tensors.append(tensor)


def _separately_differentiable(outputs: list[Any], inputs: Sequence[Tensor]) -> list[Any]:
    """Hides aliasing from AOTAutograd, which gives no tangent to a view of an input or output."""
    tensors = [value for value in (*inputs, *outputs) if isinstance(value, Tensor)]
    users = Counter(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)

    def hide(tensor: Tensor) -> Tensor:
        is_shared = users[StorageWeakRef(tensor.untyped_storage())] > 1
        if is_shared and tensor.requires_grad and torch.is_grad_enabled():
            tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
        return tensor

    return [hide(value) if isinstance(value, Tensor) else value for value in outputs]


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


def _trace(call: _Call, examples: Examples, dynamic: Any) -> fx.GraphModule:
    fakes = call.fake_inputs(examples, dynamic)

    class Flat(nn.Module):
        def forward(self, *inputs: Tensor) -> list[Any]:
            with _UnfusedLstm():
                return call.run(inputs)

    with contextlib.ExitStack() as stack:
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


def _check_is_self_contained(pair: Pair, call: _Call) -> None:
    """Refuses what needs more than a graph to behave as in eager."""
    for role in pair.output_roles:
        if not isinstance(role, PlainAOTOutput):
            raise UnsupportedError(
                "the model changes an input's shape in place, or writes to it in a way that needs "
                "a gradient; work on a clone, write under no_grad, or use torch.compile"
            )
    for node in pair.module.graph.find_nodes(op="get_attr"):
        constant = getattr(pair.module, node.target)
        if any(constant is tensor for tensor in call.replaced):
            raise UnsupportedError(UNREGISTERED_STATE)
        if isinstance(constant, Tensor) and constant.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"a tensor of shape {list(constant.shape)} needs a gradient, but is neither an "
                "argument nor a parameter of the model; pass it in, or export under no_grad"
            )
    mutated = {pair.inputs.index(node) for node in pair.forward.mutations}
    for index, about in enumerate(call.inputs):
        if about.aliases is not None and mutated & {index, about.aliases}:
            raise UnsupportedError(
                f"{call.inputs[about.aliases].label} and {about.label} share memory, and the "
                "model writes to one of them"
            )
