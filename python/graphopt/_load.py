"""graphopt.load: a compiled library as a Python callable."""

import contextlib
import ctypes
import functools
import json
import operator
import os
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import _graphopt
from graphopt import _structure
from graphopt._compiler import library_folder
from graphopt._errors import Error
from graphopt._structure import Description


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Callable[..., Any]:
    """Loads a library that the graphopt CLI wrote, as a callable that autograd differentiates.

    It takes the parameters, the buffers and then the model's own arguments, by position or by
    name. Given `model`, it takes the parameters and buffers from that module at each call.
    Weights that are stored in the library need not be passed, and are its `weights` dict.
    """
    return _Loaded(open_library(Path(path).read_bytes(), os.fspath(path)), model)


def open_library(image: bytes, name: str) -> _graphopt.Library:
    if not image.startswith(b"\x7fELF") or b"graphopt_entry\0" not in image:
        raise Error(f"cannot load {name}: it is not a library that graphopt compiled")
    # The section headers come last. dlopen would crash on a file that ends early.
    headers, header_size, header_count = struct.unpack_from("=Q10xHH", image.ljust(64), 40)
    if headers + header_size * header_count > len(image):
        raise Error(f"cannot load {name}: the file is truncated")
    # dlopen caches by name and maps the file itself. A private copy lets the original be replaced.
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        private = Path(folder, Path(name).name)
        private.write_bytes(image)
        # A bundle's libraries lie beside it.
        if (bundled := Path(name).absolute().with_name("lib")).is_dir():
            Path(folder, "lib").symlink_to(bundled)
        if b"libgraphopt_torch.so\0" in image:
            _load_bridge()
        try:
            return _graphopt.Library(str(private))
        except RuntimeError as error:
            reason = str(error).removeprefix(f"{private}: ")
            raise Error(f"cannot load {name}: {reason}") from None


@functools.cache
def _load_bridge() -> None:
    """A library then uses this installation's, wherever the one that compiled it has gone."""
    with contextlib.suppress(Error, OSError):
        ctypes.CDLL(str(library_folder() / "libgraphopt_torch.so"))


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


def _default_convention(library: _graphopt.Library) -> Description:
    """For a graph that graphopt.export did not write."""
    outputs = [{"tensor": index} for index in range(len(library.outputs))]
    ports = enumerate(library.inputs)
    return {
        "arguments": [{"name": p.name, "tensor": index} for index, p in ports if not p.is_state],
        "result": outputs[0] if len(outputs) == 1 else _structure.tuple_of(outputs),
    }


class _Loaded:
    def __init__(self, library: _graphopt.Library, model: nn.Module | None) -> None:
        metadata = json.loads(library.description).get("metadata") or {}
        convention = metadata.get("python") or _default_convention(library)
        self._call = library.call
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
