"""Refuses each effect of a program that would not end up in its graph."""

import contextlib
import functools
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from graphopt._capture.layouts import Call
from graphopt._errors import MistracedError, UnsupportedError
from graphopt._torch import (
    DisableTorchFunction,
    FunctionalTensor,
    OpOverload,
    TorchDispatchMode,
    checking_saved_tensor_hooks,
    disable_current_modes,
    is_mkldnn_enabled,
    pytree,
    schema_of,
    set_mkldnn_enabled,
    zip_schema,
)

UNREGISTERED_STATE = (
    "the model updates a tensor that is neither an argument, a parameter nor a buffer; "
    "pass it in, or use register_buffer"
)

_TORCH = f"{Path(torch.__file__).parent}/"
_ACTS_FOR_USER = (f"{_TORCH}optim/", f"{_TORCH}nn/")
_BACKWARD = (Tensor.backward, torch.autograd.backward, Tensor.retain_grad)
# These change nothing but a tensor's Python object or its history, which the trace follows.
_HARMLESS_SETTERS = ("requires_grad", "_backward_hooks")
# Set by no_grad, sdpa_kernel and torch.func, for as long as those last.
_SCOPED_SETTINGS = ("grad_enabled", "sdp", "requires_grad_allowed")


def _refuse(what: str, instead: str = "use torch.compile") -> NoReturn:
    raise UnsupportedError(f"the model {what}, which a graph cannot express; {instead}")


def storages_of(values: Any) -> list[StorageWeakRef]:
    tensors = [x for x in pytree.tree_leaves(values) if isinstance(x, FunctionalTensor)]
    return [StorageWeakRef(x.elem.untyped_storage()) for x in tensors if x.layout is torch.strided]


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Tensor], on_write: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_write = on_write
        self.varying = set(storages_of(inputs))
        self._advance_generator()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _advance_generator(self) -> None:
        """Tracing draws nothing, so a model that rewinds the generator would go unnoticed."""
        with disable_current_modes(), DisableTorchFunction():
            torch.rand((), device="cpu")
            self._generator = torch.get_rng_state()

    def check_generator(self) -> None:
        with disable_current_modes(), DisableTorchFunction():
            if not torch.equal(torch.get_rng_state(), self._generator):
                _refuse("seeds or rewinds the random generator")

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The wrapper's ops on its inner tensors come here next.
        kwargs = kwargs or {}
        written: list[Any] = []
        draws = False
        if isinstance(func, OpOverload):
            draws = torch.Tag.nondeterministic_seeded in func.tags
            if schema_of(func).is_mutable:
                arguments = zip_schema(schema_of(func), args, kwargs)
                written = pytree.tree_leaves(
                    [value for about, value in arguments if about.is_write]
                )
        # Tracing would carry out a write to a real tensor.
        if any(isinstance(x, Tensor) and not isinstance(x, FunctionalTensor) for x in written):
            raise UnsupportedError(UNREGISTERED_STATE)
        if written:
            self._on_write(written)
        if draws:
            self.check_generator()
            self._advance_generator()
        result = func(*args, **kwargs)
        is_custom = getattr(func, "namespace", None) not in ("aten", "prim", "prims")
        if draws or is_custom or not self.varying.isdisjoint(storages_of((args, kwargs))):
            self.varying.update(storages_of((result, written)))
        return result


def _is_asked_by_model() -> bool:
    """PyTorch's own tracing looks at gradients too, as for torch.cond."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "_check"):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not file.startswith((_TORCH, f"{Path(__file__).parents[1]}/")) or file.startswith(
        _ACTS_FOR_USER
    )


class _Functions(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], calls: list[Call]) -> None:
        super().__init__()
        self._inputs = set(storages_of(inputs))
        self._calls = calls

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # torch.cond and its kin run Dynamo, which traces this method.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        self._check(func, args)
        result = func(*args, **kwargs)
        self._calls.append(Call(func, args, kwargs, result))
        return result

    def _check(self, func: Callable[..., Any], args: tuple[Any, ...]) -> None:
        action = getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if func in _BACKWARD:
            _refuse(f"calls {action}(), to fill .grad", "use torch.autograd.grad or torch.compile")
        if func is Tensor.register_hook and args[0].is_leaf:
            _refuse("puts a hook on an input", "do that before the call")
        if attribute in ("grad", "_grad") and _is_asked_by_model():
            _refuse("uses a tensor's .grad, as an optimizer's step does")
        if attribute == "data" and action == "__set__":
            raise UnsupportedError("the model assigns to a tensor's .data; use copy_ under no_grad")
        if action in ("__set__", "__delete__", "requires_grad_") and _is_asked_by_model():
            is_harmless = action == "requires_grad_" or attribute in _HARMLESS_SETTERS
            if not is_harmless or not isinstance(args[0], FunctionalTensor):
                _refuse(f"sets a tensor's {attribute or 'requires_grad'}")
        if action in ("resize_", "resize_as_") and self._inputs.intersection(storages_of(args[0])):
            _refuse(f"changes an input's storage with {action}")
        if action in ("untyped_storage", "storage") and _is_asked_by_model():
            _refuse("uses a tensor's storage")


def check_no_setters(calls: Sequence[Call]) -> None:
    """Dynamo puts some changes of PyTorch's settings in its graph, and AOTAutograd drops them."""
    for call in calls:
        is_setter = re.match(r"_?(unsafe_)?set_\w|_?increment_version", call.name)
        if is_setter and not any(word in call.name for word in _SCOPED_SETTINGS):
            raise MistracedError(f"{call.name} changes more than the graph's tensors")


def _flag(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _autocast(device: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    functions = torch.is_autocast_enabled, torch.set_autocast_enabled
    return functools.partial(functions[0], device), functools.partial(functions[1], device)


# How to read each, and how to put it back.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "CPU's autocast mode": _autocast("cpu"),
    "GPU's autocast mode": _autocast("cuda"),
    "choice of deterministic algorithms": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    "precision of products": _flag(vars(torch.backends)["mkldnn"].matmul, "fp32_precision"),
    "use of oneDNN": (is_mkldnn_enabled, set_mkldnn_enabled),
    "number of threads": (torch.get_num_threads, torch.set_num_threads),
    "state of Python's random generator": (random.getstate, random.setstate),
    "state of NumPy's random generator": (
        lambda: pickle.dumps(np.random.get_state()),
        lambda state: np.random.set_state(pickle.loads(state)),
    ),
}


def _check_pack_hook(pack: object) -> None:
    """Tracing ignores saved-tensor hooks, which is right only if they leave the values alone."""
    if not getattr(pack, "__qualname__", "").startswith("save_on_cpu."):
        _refuse("sets saved-tensor hooks", "set them around the call, or use torch.compile")


@contextlib.contextmanager
def watching_effects(
    inputs: Sequence[Tensor], calls: list[Call], last_writes: dict[StorageWeakRef, int]
) -> Iterator[Callable[[Tensor], bool]]:
    """Yields a test for whether a traced tensor depends on the inputs or on chance.

    Adds to `calls` each call that the model makes of PyTorch, and to `last_writes` the place
    among those of the last write to each storage.
    """

    def note_write(tensors: Any) -> None:
        last_writes.update(dict.fromkeys(storages_of(tensors), len(calls)))

    settings = {name: read() for name, (read, _) in _SETTINGS.items()}
    needs_gradient = [x.requires_grad for x in inputs]
    with disable_current_modes():
        generator = torch.get_rng_state()
    try:
        ops = _Ops(inputs, note_write)
        with ops, _Functions(inputs, calls), checking_saved_tensor_hooks(_check_pack_hook):
            yield lambda tensor: not ops.varying.isdisjoint(storages_of(tensor))
        ops.check_generator()
        for name, (read, _) in _SETTINGS.items():
            if read() != settings[name]:
                _refuse(f"changes the {name}")
        if any(
            x.is_leaf and x.requires_grad != did
            for x, did in zip(inputs, needs_gradient, strict=True)
        ):
            _refuse("changes whether an input needs a gradient", "do that before the call")
    finally:
        with disable_current_modes():
            torch.set_rng_state(generator)
        for name, (read, restore) in _SETTINGS.items():
            if read() != settings[name]:
                restore(settings[name])
