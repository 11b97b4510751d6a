"""A compiled library, with its stored weights. Calling it calls its first entry point."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from graphopt._errors import Error
from graphopt._native import extension
from graphopt._runtime.binding import Binding, describe_model
from graphopt._runtime.entry_point import EntryPoint, Stored, convention_of
from graphopt._runtime.library import LibraryFile
from graphopt._runtime.optimizers import RATES
from graphopt._runtime.structure import Description


def _exported_model(convention: Description, model: nn.Module) -> Description:
    """A graph that does not describe its model is held to the model as it is now."""
    exported: Description = convention.get("model") or describe_model(model, ())
    if "model" not in convention and "training" in convention:
        exported["modules"][""]["training"] = repr(convention["training"])
    return exported


def _stored_weights(libraries: list["extension.Library"]) -> Stored:
    stored: Stored = {}
    ports = [library.inputs for library in libraries]
    pairs = [*zip(libraries, ports, strict=True)]
    trained = {inputs[dx.of].name for library, inputs in pairs for dx in library.gradients}
    for library, inputs in pairs:
        for n, port in enumerate(inputs):
            if library.reads_in_place(n):
                stored.setdefault(port.name, None)
            elif stored.get(port.name) is None and (copy := library.stored_weight(n)) is not None:
                stored[port.name] = nn.Parameter(copy) if port.name in trained else copy
    return stored


class Loaded(EntryPoint):
    """Users' pickles name this class, LibraryFile and Binding, and hold their __getstate__."""

    def __init__(self, file: LibraryFile, model: nn.Module | None) -> None:
        self._file, self._libraries = file, file.library.entry_points()
        self._stored = _stored_weights(self._libraries)
        self._open_entry_points([self._bind_model(each, model) for each in self._libraries])

    def _bind_model(self, library: "extension.Library", model: nn.Module | None) -> Binding | None:
        state = [port.name for port in library.inputs if port.is_state]
        if model is None:
            if self._stored and (missing := [name for name in state if name not in self._stored]):
                raise Error(
                    f"the library needs '{missing[0]}', so it must be loaded with the model"
                )
            return None
        convention = convention_of(library)
        if folded := convention.get("folded"):
            raise Error(
                f"the library holds only what rules made of '{folded[0]}', so it cannot follow a "
                "model's weights; load it without the model, or compile with --disable fold_weights"
            )
        binding = Binding(model, state, self.weights, _exported_model(convention, model))
        if RATES in self._stored:
            # A whole step trains the model's tensors. `weights` must not keep their first values.
            self._stored.update(binding.found())
        return binding

    def _open_entry_points(self, bindings: list[Binding | None]) -> None:
        super().__init__(self._libraries[0], self._stored, bindings[0])
        others = zip(self._libraries[1:], bindings[1:], strict=True)
        self._others = {x.name: EntryPoint(x, self._stored, binding) for x, binding in others}
        self._bindings = bindings

    @property
    def entries(self) -> dict[str, Callable[..., Any]]:
        """The entry points by name. They share `weights`."""
        return {self._libraries[0].name: self, **self._others}

    @property
    def weights(self) -> dict[str, Tensor]:
        """Tensors of the stored weights, which later calls read."""
        for library in self._libraries if any(x is None for x in self._stored.values()) else []:
            for n, port in enumerate(library.inputs):
                if port.name in self._stored and self._stored[port.name] is None:
                    with torch.inference_mode(False):
                        self._stored[port.name] = library.stored_weight(n)
        return cast(dict[str, Tensor], self._stored)

    @weights.setter
    def weights(self, weights: dict[str, Tensor]) -> None:
        self._stored = cast(Stored, weights)
        self._open_entry_points(self._bindings)

    def parameters(self) -> list[Tensor]:
        """The stored weights that get gradients, for an optimizer."""
        return [weight for weight in self.weights.values() if weight.requires_grad]

    @torch.no_grad()
    def reset(self) -> None:
        """Gives each of `weights` that an entry point writes its stored value again."""
        if self._binding is not None:
            raise Error("a library that was loaded with a model has the model's state; reset that")
        for library in self._libraries:
            for n, port in enumerate(library.inputs):
                is_state = port.is_written or port.name == RATES
                if is_state and (state := self._stored.get(port.name)) is not None:
                    if (value := library.stored_weight(n)) is None:
                        raise Error("the stored values lie beside the library; load it again")
                    state.copy_(value)

    def __getstate__(self) -> dict[str, Any]:
        state = {"file": self._file, "weights": self.weights, "binding": self._binding}
        return state | {"more_bindings": self._bindings[1:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._file, self._stored = state["file"], state["weights"]
        self._libraries = self._file.library.entry_points()
        self._open_entry_points([state["binding"], *state.get("more_bindings", [])])
