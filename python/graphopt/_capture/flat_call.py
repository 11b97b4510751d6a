"""A model and its arguments, as the function from flat tensors to flat results that is traced."""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback as fx_traceback
from torch.multiprocessing.reductions import StorageWeakRef

from graphopt._capture import writer
from graphopt._capture.assignments import Assignments
from graphopt._capture.effects import watching_effects
from graphopt._capture.examples import Examples, request_at, requested_dims
from graphopt._capture.layout_uses import Run
from graphopt._capture.layouts import Call
from graphopt._capture.module_calls import ModuleCall
from graphopt._capture.origins import OriginRecorder
from graphopt._capture.purpose import Purpose
from graphopt._capture.state import substituted, write_replacements
from graphopt._capture.symbols import SYMBOLIC
from graphopt._errors import UnsupportedError
from graphopt._native import extension
from graphopt._runtime import structure
from graphopt._runtime.binding import describe_model
from graphopt._runtime.snapshot import Snapshot
from graphopt._runtime.structure import Description
from graphopt._subclasses import plain_parts, rebuilt
from graphopt._torch import is_traceable_wrapper_subclass, pytree


def _argument_names(model: Callable[..., Any], count: int, taken: Iterable[str]) -> list[str]:
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        parameters = list(signature.parameters.values())
    except ValueError:  # a builtin
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    spare = (f"arg{n}" for n in range(len(names), 2**31) if f"arg{n}" not in taken)
    return [names[n] if n < len(names) else next(spare) for n in range(count)]


def _entry_point(model: Callable[..., Any], method: str | None) -> Callable[..., Any]:
    """`forward` is called through its module, so that the hooks run."""
    if method is None or (method == "forward" and isinstance(model, nn.Module)):
        return model
    found: object = getattr(model, method, None)
    if not callable(found):
        raise ValueError(f"{type(model).__name__} has no method '{method}'")
    return found


class FlatCall:
    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        method: str | None = None,
        purpose: Purpose | None = None,
    ) -> None:
        self.model = model
        self._purpose = purpose or Purpose()
        self._function = _entry_point(model, method)
        self.inputs: list[writer.Input] = []
        self.tensors: list[Tensor] = []
        self.overlapping: list[tuple[int, int]] = []  # the inputs that share elements
        self._storages: dict[StorageWeakRef, list[int]] = defaultdict(list)
        self._state: dict[str, Tensor] = {}
        if isinstance(model, nn.Module):
            for name, parameter in model.named_parameters():
                self._add_state(parameter, name, "parameter")
            for name, buffer in model.named_buffers():
                self._add_state(buffer, name, "buffer")
        self._args, self._kwargs = args, kwargs
        named = [
            *zip(_argument_names(self._function, len(args), kwargs), args, strict=True),
            *kwargs.items(),
        ]
        self._arguments = {
            name: structure.map_leaves(value, name, self._describe_argument)
            for name, value in named
        }
        # What the latest run did.
        self.assignments = Assignments(model, [], bool)
        self.assigned_values: dict[str, Description] = {}  # by path, of those that are repeated
        self.torch_calls: list[Call] = []
        self.latest = Run([], [], [], {})
        self.module_calls: dict[str, ModuleCall] = {}
        self._result: Description = {}
        self._replaced: list[str] = []
        self.code_run: set[CodeType] = set()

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
            fake = examples.fake(tensor, dims, about.label)
            fakes.append(fake if about.role == "argument" else self._purpose.state_as_held(fake))
        return fakes

    def run(self, inputs: Sequence[Tensor]) -> list[Any]:
        remaining = iter(inputs)
        state = {name: rebuilt(tensor, remaining) for name, tensor in self._state.items()}
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda _: next(remaining), (self._args, self._kwargs)
        )
        named = dict(zip(self._arguments, (*args, *kwargs.values()), strict=True))
        # PyTorch runs this twice. By then it is known which buffers will be overwritten, and
        # backward may need their old values.
        shown = {name: x.clone() if name in self._replaced else x for name, x in state.items()}
        self.torch_calls = []
        last_writes: dict[StorageWeakRef, int] = {}
        with (
            substituted(self.model, shown, named) as (changes, replacements),
            fx_traceback.preserve_node_meta(),
            watching_effects(inputs, self.torch_calls, last_writes) as varies,
        ):
            meta = fx_traceback.get_current_meta()
            recorder = OriginRecorder(self.model)
            try:
                with recorder:
                    result = self._function(*args, **kwargs)
            finally:
                for key in ("nn_module_stack", "source_fn_stack", "stack_trace"):
                    meta.pop(key, None)
        self.code_run, self.module_calls = recorder.code, recorder.module_calls
        self._replaced = [*replacements]
        self.assignments = Assignments(self.model, changes, varies)

        outputs: list[Any] = []

        def describe(value: Any, path: str) -> Description:
            if not isinstance(value, (Tensor, *SYMBOLIC)):
                return {"constant": structure.literal(value, path)}
            outputs.append(value)
            return {"output": len(outputs) - 1}

        self._result = structure.map_leaves(result, "result", describe)
        self.assigned_values = {
            each.change.path: structure.map_leaves(each.change.new, each.change.path, describe)
            for each in self.assignments.repeated
        }
        assigned = Snapshot({"": [*replacements.values(), *(each.new for each in changes)]}).tensors
        self.latest = Run(self.torch_calls, inputs, [*outputs, *assigned], last_writes)
        outputs = self._purpose.detach_outputs(outputs, result)
        return _separately_differentiable(write_replacements(state, replacements, outputs), inputs)

    def convention(self, results: list[Description]) -> Description:
        def written(description: Description) -> Description:
            description = copy.deepcopy(description)
            for leaf in structure.leaves(description):
                if "output" in leaf:
                    leaf.update(results[leaf.pop("output")])
            return description

        convention: Description = {
            "arguments": [{"name": name, **value} for name, value in self._arguments.items()],
            "result": written(self._result),
            "frozen": [n for n, tensor in enumerate(self.tensors) if not tensor.requires_grad],
            "gradients": torch.is_grad_enabled(),
        }
        if not isinstance(self.model, nn.Module):
            return convention
        return convention | {
            "model": describe_model(self.model, self.code_run, self.assignments.touched),
            "replaced": self._replaced,
            "assignments": [
                {"module": each.module, "name": each.name, "appends": each.appends, "key": each.key}
                | {"value": written(self.assigned_values[each.change.path])}
                for each in self.assignments.repeated
            ],
        }

    def _describe_argument(self, value: Any, path: str) -> Description:
        if not isinstance(value, Tensor):
            return {"constant": structure.literal(value, path)}
        self._add_input(value, path, "argument")
        return {"tensor": len(self.inputs) - 1}

    def _add_state(self, tensor: Tensor, name: str, role: str) -> None:
        is_wrapper = is_traceable_wrapper_subclass(tensor)
        if is_wrapper and tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name} is a {type(tensor).__name__} that needs a gradient; freeze it, export "
                "under no_grad, or use torch.compile"
            )
        self._state[name] = tensor
        for label, part in plain_parts(name, tensor):
            self._add_input(part, label, role)

    def _add_input(self, tensor: Tensor, label: str, role: str) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{label} is not initialized yet; run the model once before export")
        index, shared = len(self.inputs), []
        if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0:
            neighbours = self._storages[StorageWeakRef(tensor.untyped_storage())]
            shared = [n for n in neighbours if extension.may_overlap(self.tensors[n], tensor)]
            neighbours.append(index)
        self.overlapping += [(other, index) for other in shared]
        self.inputs.append(writer.Input(label, role, shared[0] if shared else None))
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
