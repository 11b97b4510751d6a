"""Turns example tensors into the fake tensors that are traced, with symbolic sizes on request."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from graphopt._capture.symbols import RESERVED_WORDS
from graphopt._errors import UnsupportedError
from graphopt._torch import (
    ConstantSource,
    FakeTensorMode,
    is_traceable_wrapper_subclass,
    wrapping_convolution_choice,
)

# The symbolic dims of a tensor, each with its name or None.
Dims = dict[int, str | None]


def requested_dims(request: Any, tensor: Tensor, label: str) -> Dims:
    if request is True:
        # PyTorch always traces a size of 0 or 1 as a constant.
        return {dim: None for dim, size in enumerate(tensor.shape) if size > 1}
    if not request:
        return {}
    if not isinstance(request, Mapping):
        raise TypeError(f"dynamic must give {label} a bool, None, or names as in {{0: 'batch'}}")
    dims: Dims = {}
    for dim, given in request.items():
        if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(f"dynamic names dim {dim!r} of {label}, which has {tensor.ndim} dims")
        if given is None or given is Dim.STATIC:
            continue
        if given is Dim.AUTO or given is Dim.DYNAMIC:
            dims |= {dim % tensor.ndim: None} if tensor.shape[dim] > 1 else {}
            continue
        name = dims[dim % tensor.ndim] = given.__name__ if isinstance(given, Dim) else given
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ValueError(f"dynamic must name a dim with an ASCII identifier, not {name!r}")
        if name in RESERVED_WORDS:
            raise ValueError(f"'{name}' cannot name a dim, since it has a meaning in expressions")
        if tensor.shape[dim] < 2:
            raise ValueError(
                f"dim {dim} of {label} ('{name}') needs an example size of 2 or more, "
                "because PyTorch traces sizes of 0 and 1 as constants"
            )
    return dims


def request_at(request: Any, keys: Sequence[str]) -> Any:
    """The part of a nested `dynamic` request that is for the tensor at `keys`."""
    for key in keys:
        if isinstance(request, Mapping):
            request = next((item for k, item in request.items() if str(k) == key), None)
        elif isinstance(request, Sequence) and key.isdigit():
            request = request[int(key)] if int(key) < len(request) else None
    return request


class Examples:
    def __init__(self) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.named_sizes: dict[str, torch.SymInt] = {}
        self.shown_as: dict[str, str] = {}  # what a message calls each of PyTorch's symbols
        self._count = 0

    def fake(self, tensor: Tensor, dims: Dims, label: str) -> Tensor:
        """Shares storage with no other, so that the graph is valid for any such arguments."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UnsupportedError(f"{label} is a sparse, nested or quantized tensor")
        if is_traceable_wrapper_subclass(tensor):
            raise UnsupportedError(f"{label} is a {type(tensor).__name__}; use torch.compile")
        sizes: list[Any] = [
            self._size(tensor, dim, dims[dim], label) if dim in dims else size
            for dim, size in enumerate(tensor.shape)
        ]
        strides = self._strides(tensor, sizes, label) if dims else tensor.stride()
        with self.mode:
            fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
            if not dims and (offset := tensor.storage_offset()):  # which as_strided can see
                storage = fake.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize)
                fake = storage.as_strided(sizes, strides, offset).detach()
        return fake.requires_grad_(tensor.requires_grad)

    def unguarded_convolution_choice(self) -> AbstractContextManager[object]:
        """Tracing asks which of PyTorch's kernels would run a convolution, to learn its layout.

        The answer is a heuristic on the sizes, which would limit a symbolic batch to 15.
        """
        return wrapping_convolution_choice(self.env.suppress_guards())

    def check_names_stayed_symbolic(self) -> None:
        for name, size in self.named_sizes.items():
            if size.node.expr.is_Integer:
                raise UnsupportedError(f"'{name}' cannot be dynamic: the model fixes it at {size}")

    def _symbol(self, example: int, shown_as: str) -> torch.SymInt:
        self._count += 1
        source = ConstantSource(f"size{self._count}")
        symbol = self.env.create_symbol(example, source, DimDynamic.DYNAMIC)
        size = self.env.create_symintnode(symbol, hint=example, source=source)
        assert isinstance(size, torch.SymInt)
        self.shown_as[str(symbol)] = shown_as
        return size

    def _size(self, tensor: Tensor, dim: int, name: str | None, label: str) -> torch.SymInt:
        example = tensor.shape[dim]
        if name is None:
            return self._symbol(example, f"{label}.size({dim})")
        if name not in self.named_sizes:
            self.named_sizes[name] = self._symbol(example, name)
        size = self.named_sizes[name]
        if size.node.hint != example:
            raise ValueError(f"'{name}' is {example} in {label}, but was {size.node.hint} before")
        return size

    def _strides(self, tensor: Tensor, sizes: list[Any], label: str) -> list[Any]:
        """A stride that steps over a whole inner dim follows that dim's size."""
        strides: list[Any] = list(tensor.stride())
        extents: dict[int, Any] = {0: 0, 1: 1}
        for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
            example = tensor.stride(dim)
            if example in extents:
                strides[dim] = extents[example]
            else:
                strides[dim] = self._symbol(example, f"{label}.stride({dim})")
            extents.setdefault(example * tensor.shape[dim], strides[dim] * sizes[dim])
        return strides
