"""Keeps tracing from changing a model, and notices state that a graph would lose."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from graphopt._errors import UnsupportedError

_SET_DATA = vars(torch._C.TensorBase)["data"].__set__

UNREGISTERED_STATE = (
    "the model updates a tensor that is neither an argument, a parameter nor a buffer; "
    "pass it in, or use register_buffer"
)


@contextlib.contextmanager
def substituted(model: object, state: dict[str, Tensor], replaced: list[Tensor]) -> Iterator[None]:
    """Runs a model on other parameters and buffers, and undoes what it assigns to itself.

    Adds to `replaced` the other tensors whose place in the model it gave to new ones.
    """
    with _RefuseOutsideWrites(), _RefuseDataAssignment():  # type: ignore[no-untyped-call]
        if not isinstance(model, nn.Module):
            yield
            return
        final = dict(state)
        with _restored(model, replaced), _reparametrize_module(model, final, tie_weights=True):
            yield
    for name, old in state.items():
        if (new := final[name]) is not old:
            if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise UnsupportedError(f"the model replaces {name} with another size or dtype")
            with torch.no_grad():
                old.copy_(new)


@contextlib.contextmanager
def _restored(model: nn.Module, replaced: list[Tensor]) -> Iterator[None]:
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [v for c in containers for v in c.values() if type(v) in (dict, list, set)]
    contents = [container.copy() for container in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            is_dict = isinstance(container, dict)
            now, before = (
                (container.values(), content.values()) if is_dict else (container, content)
            )
            present = set(map(id, now))
            replaced += [x for x in before if isinstance(x, Tensor) and id(x) not in present]
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


class _RefuseOutsideWrites(TorchDispatchMode):
    """Tracing would carry out a write to a real tensor."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            for parameter, value in torch._library.utils.zip_schema(func._schema, args, kwargs):
                written = pytree.tree_leaves(value) if parameter.is_write else ()
                if any(
                    isinstance(x, Tensor) and not isinstance(x, FunctionalTensor) for x in written
                ):
                    raise UnsupportedError(UNREGISTERED_STATE)
        return func(*args, **kwargs)


class _RefuseDataAssignment(TorchFunctionMode):
    """Tracing would ignore `x.data = y`."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func == _SET_DATA:
            raise UnsupportedError("the model assigns to a tensor's .data; use copy_ under no_grad")
        return func(*args, **(kwargs or {}))
