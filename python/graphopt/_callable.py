"""A compiled library, called with the model's own arguments."""

import contextlib
import json
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from graphopt import _structure
from graphopt._errors import Error
from graphopt._structure import Description

if TYPE_CHECKING:
    from graphopt._load import Library


def _slot(model: nn.Module | None, name: str, stored: dict[str, Tensor]) -> tuple[Any, str]:
    """Where a module keeps a parameter or buffer, which `to` and others may replace."""
    prefix, _, key = name.rpartition(".")
    with contextlib.suppress(AttributeError):
        module = model.get_submodule(prefix) if model is not None else nn.Module()
        for table in (module._parameters, module._buffers):
            if table.get(key) is not None:
                return table, key
    if name in stored:
        return stored, name
    raise Error(f"the library needs '{name}', but the model has no such parameter or buffer")


def _default_convention(library: "Library") -> Description:
    """For a graph that graphopt.export did not write."""
    outputs = [{"tensor": index} for index in range(len(library.outputs))]
    ports = enumerate(library.inputs)
    return {
        "arguments": [{"name": p.name, "tensor": index} for index, p in ports if not p.is_state],
        "result": outputs[0] if len(outputs) == 1 else _structure.tuple_of(outputs),
    }


class Loaded:
    def __init__(self, library: "Library", model: nn.Module | None) -> None:
        metadata = json.loads(library.description).get("metadata") or {}
        convention = metadata.get("python") or _default_convention(library)
        self._call = library.call
        self.synchronize = getattr(library, "synchronize", lambda: None)
        self._names = [port.name for port in library.inputs]
        self._result: Description = convention["result"]
        self._frozen: list[int] = convention.get("frozen", []) if library.gradients else []
        self._model = model
        self._training: bool | None = None if model is None else convention.get("training")

        copies = {name: library.stored_weight(n) for n, name in enumerate(self._names)}
        self.weights = {name: copy for name, copy in copies.items() if copy is not None}

        ports = enumerate(library.inputs)
        state: list[Description] = [{"name": p.name, "tensor": n} for n, p in ports if p.is_state]
        bound = state if model is not None or self.weights else []
        slots = [_slot(model, entry["name"], self.weights) for entry in bound]
        self._tables = [table for table, _ in slots]
        self._keys = [key for _, key in slots]
        self._bound_indices = [entry["tensor"] for entry in bound]
        self._parameters: list[Description] = state[len(bound) :] + convention["arguments"]
        indices = self._bound_indices + [entry.get("tensor") for entry in self._parameters]
        is_flat = None not in indices and len(indices) == len(self._names)
        # For each input, its place among the state and the arguments, unless those are nested.
        self._places = sorted(range(len(indices)), key=indices.__getitem__) if is_flat else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = map(operator.getitem, self._tables, self._keys)
        if self._places is not None and not kwargs and len(args) == len(self._parameters):
            inputs = [*map([*state, *args].__getitem__, self._places)]
        else:
            found = dict(zip(self._bound_indices, state, strict=True)) | self._bind(args, kwargs)
            inputs = [found[index] for index in range(len(self._names))]
        self._check_mode(inputs)
        return _structure.build(self._result, self._call(*inputs))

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
                _structure.collect(parameter, value, name, tensors)
            elif any("tensor" in leaf for leaf in _structure.leaves(parameter)):
                raise TypeError(f"missing argument '{name}'")
        return tensors

    def _check_mode(self, inputs: list[Any]) -> None:
        """Refuses a call whose answer would differ from eager's without a word."""
        if self._model is not None and self._training not in (None, self._model.training):
            mode = "train" if self._training else "eval"
            raise Error(f"the model was exported in {mode}() mode, but is no longer in it")
        if torch.is_grad_enabled():
            for index in self._frozen:
                if isinstance(inputs[index], Tensor) and inputs[index].requires_grad:
                    raise Error(f"'{self._names[index]}' needs a gradient, but did not at export")
