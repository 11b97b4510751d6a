"""One entry point of a compiled library, called with the model's own arguments."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graphopt._errors import Error
from graphopt._native import extension
from graphopt._runtime import structure
from graphopt._runtime.binding import Binding
from graphopt._runtime.structure import Description

# By name. None stands for a weight that is read inside the library.
Stored = dict[str, Tensor | None]


def convention_of(library: "extension.Library") -> Description:
    """How the model's arguments and results map to the library's inputs and outputs."""
    metadata = json.loads(library.description).get("metadata") or {}
    if recorded := metadata.get("python"):
        return dict(recorded)
    # graphopt.export did not write this graph, so it takes and returns flat tensors.
    outputs = [{"tensor": index} for index in range(len(library.outputs))]
    ports = enumerate(library.inputs)
    return {
        "arguments": [{"name": p.name, "tensor": index} for index, p in ports if not p.is_state],
        "result": outputs[0] if len(outputs) == 1 else structure.tuple_of(outputs),
    }


class _WithoutBackward(torch.autograd.Function):
    """The results need a gradient, as eager's would, and asking for it is an error."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], name: str, *_: Tensor) -> Any:
        ctx.input_name = name
        return call()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise Error(f"'{ctx.input_name}' needs a gradient, but the library has no backward")


class EntryPoint:
    def __init__(
        self, library: "extension.Library", stored: Stored, binding: Binding | None
    ) -> None:
        convention = convention_of(library)
        self._stored, self._binding = stored, binding
        self._call, self.synchronize = library.call, library.synchronize
        self._names = [port.name for port in library.inputs]
        self._result: Description = convention["result"]
        self._assignments: list[Description] = convention.get("assignments", [])
        self._replaced: list[str] = convention.get("replaced", [])
        # `_frozen` lists the inputs that get no gradient from the library. Export knows them if it
        # ran with gradients on; otherwise they are all the inputs.
        self._has_backward = bool(library.gradients)
        is_known = self._has_backward or convention.get("gradients", False)
        self._frozen: list[int] = (
            convention.get("frozen", []) if is_known else [*range(len(self._names))]
        )
        self._is_state = [port.is_state for port in library.inputs]

        ports = enumerate(library.inputs)
        state: list[Description] = [{"name": p.name, "tensor": n} for n, p in ports if p.is_state]
        bound = state if binding or stored else []
        self._bound_names = [entry["name"] for entry in bound]
        self._bound_indices = [entry["tensor"] for entry in bound]
        self._parameters: list[Description] = state[len(bound) :] + convention["arguments"]
        indices = self._bound_indices + [entry.get("tensor") for entry in self._parameters]
        self._open = sorted({*range(len(self._names))} - {*self._bound_indices})
        gathered = self._bound_indices + self._open
        # For each input, its place among the state and then the other inputs.
        self._order = sorted(range(len(gathered)), key=gathered.__getitem__)
        is_flat = None not in indices and len(indices) == len(self._names)
        # For each input, its place among the state and the arguments, unless those are nested.
        self._places = sorted(range(len(indices)), key=indices.__getitem__) if is_flat else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        binding = self._binding
        state = binding.state() if binding else map(self._stored.__getitem__, self._bound_names)
        if self._places is not None and not kwargs and len(args) == len(self._parameters):
            inputs = [*map([*state, *args].__getitem__, self._places)]
        else:
            found = self._bind(args, kwargs)
            inputs = [*map([*state, *map(found.__getitem__, self._open)].__getitem__, self._order)]
        if binding is None or not (self._assignments or self._replaced):
            return structure.build(self._result, self._run(inputs))
        return self._run_and_assign(binding.model, inputs)

    def _run(self, inputs: list[Any]) -> Any:
        if not self._frozen or not torch.is_grad_enabled():
            return self._call(*inputs)
        wanting = [n for n in self._frozen if getattr(inputs[n], "requires_grad", False)]
        if not wanting:
            return self._call(*inputs)
        # Weights have requires_grad by default, in inference too. So with a library that has no
        # backward, they are an error only once a gradient is asked for.
        for index in wanting:
            if self._has_backward or not self._is_state[index]:
                raise Error(
                    f"'{self._names[index]}' needs a gradient, but did not at export; export it "
                    "with one, or call the library under no_grad"
                )
        weights = (inputs[index] for index in wanting)
        return _WithoutBackward.apply(
            lambda: self._call(*inputs), self._names[wanting[0]], *weights
        )

    def _run_and_assign(self, model: nn.Module, inputs: list[Any]) -> Any:
        # Where the model assigns a new buffer, the library writes in place. It gets a clone, so
        # that whoever holds the old tensor sees no change.
        replaced = {name: self._names.index(name) for name in self._replaced}
        for index in replaced.values():
            inputs[index] = inputs[index].clone()
        outputs = self._run(inputs)
        for name, index in replaced.items():
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, inputs[index])
        for assignment in self._assignments:
            attributes = vars(model.get_submodule(assignment["module"]))
            value = structure.build(assignment["value"], outputs)
            if assignment["appends"]:
                attributes[assignment["name"]].append(value)
            elif assignment["key"] is not None:
                attributes[assignment["name"]][assignment["key"]] = value
            else:
                attributes[assignment["name"]] = value
        return structure.build(self._result, outputs)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, Any]:
        if len(args) > len(self._parameters):
            raise TypeError(f"expected {len(self._parameters)} arguments, found {len(args)}")
        names = [parameter["name"] for parameter in self._parameters]
        if unknown := sorted(kwargs.keys() - names[len(args) :]):
            raise TypeError(f"unexpected or repeated argument '{unknown[0]}'")
        tensors: dict[int, Any] = {}
        for position, (name, parameter) in enumerate(zip(names, self._parameters, strict=True)):
            if position < len(args) or name in kwargs:
                value = args[position] if position < len(args) else kwargs.pop(name)
                structure.collect(parameter, value, name, tensors)
            elif any("tensor" in leaf for leaf in structure.leaves(parameter)):
                raise TypeError(f"missing argument '{name}'")
        return tensors
