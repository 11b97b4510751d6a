"""Turns example tensors into the fake tensors that are traced, with symbolic sizes on request."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import DimDynamic

from graphopt._capture.size_one import SizesFromOne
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

# What a symbolic size of 1 is traced as. At 2, x[1:] would have the size 1, and fix the symbol.
_INSTEAD_OF_ONE = 3


def requested_dims(request: Any, tensor: Tensor, label: str) -> Dims:
    if request is True:
        # A size of 1 is most often there to be broadcast.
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
            least = 1 if given is Dim.DYNAMIC else 2
            dims |= {dim % tensor.ndim: None} if tensor.shape[dim] >= least else {}
            continue
        name = dims[dim % tensor.ndim] = given.__name__ if isinstance(given, Dim) else given
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ValueError(f"dynamic must name a dim with an ASCII identifier, not {name!r}")
        if name in RESERVED_WORDS:
            raise ValueError(f"'{name}' cannot name a dim, since it has a meaning in expressions")
        if tensor.shape[dim] == 0:
            raise ValueError(f"dim {dim} of {label} ('{name}') needs an example size of 1 or more")
    return dims


def request_at(request: Any, keys: Sequence[str]) -> Any:
    """The part of a nested `dynamic` request that is for the tensor at `keys`."""
    for key in keys:
        if isinstance(request, Mapping):
            request = next((item for k, item in request.items() if str(k) == key), None)
        elif isinstance(request, Sequence) and key.isdigit():
            request = request[int(key)] if int(key) < len(request) else None
    return request


def _expression(size: int | torch.SymInt) -> sympy.Basic:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _widened(tensor: Tensor, dims: Dims) -> Tensor:
    """A dense layout in which the symbolic dims of size 1 are larger, since theirs says little."""
    sizes = [_INSTEAD_OF_ONE if n == 1 and d in dims else n for d, n in enumerate(tensor.shape)]
    order = [*range(tensor.ndim)]
    if not tensor.is_contiguous():
        order.sort(key=tensor.stride().__getitem__, reverse=True)
    return torch.empty_permuted(sizes, order, device="meta")


class Examples:
    """A symbolic dim is known by its name, or else as `x.size(0)`."""

    def __init__(self, instead: Mapping[str, int]) -> None:
        """`instead` has sizes to trace in the place of the example's. Each 1 in it is fixed."""
        self.env = SizesFromOne()
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.named_sizes: dict[str, torch.SymInt] = {}
        self.shown_as: dict[str, str] = {}  # what a message calls each of PyTorch's symbols
        self.given: dict[str, int] = {}  # the example's size for each symbolic dim
        self.instead = instead
        self._sizes: dict[str, int | torch.SymInt] = {}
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
        # A dim that is 1 in the example and stays so is as if it had not been asked for.
        dims = {d: n for d, n in dims.items() if tensor.shape[d] > 1 or type(sizes[d]) is not int}
        layout = _widened(tensor, dims) if any(tensor.shape[dim] == 1 for dim in dims) else tensor
        strides = self._strides(layout, sizes, label) if dims else tensor.stride()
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

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        """Whether the trace holds where each symbolic dim has this size."""
        exprs = {key: _expression(size) for key, size in self._sizes.items()}
        values = {expr: sizes[key] for key, expr in exprs.items() if expr.is_Symbol}
        agree = all(self.env.value_at(expr, values) == sizes[key] for key, expr in exprs.items())
        return agree and self.env.accepts(values)

    def refused_sizes(self) -> list[dict[str, int]]:
        """Sizes with a 1 among them, at which the model or an op may behave differently."""
        exprs = {key: _expression(size) for key, size in self._sizes.items()}
        refused = [
            {key: int(self.env.value_at(x, dict.fromkeys(ones, 1))) for key, x in exprs.items()}
            for ones in self.env.refused_ones()
        ]
        return [sizes for sizes in refused if min(sizes.values()) > 0]

    def _symbol(self, example: int, shown_as: str) -> torch.SymInt:
        self._count += 1
        source = ConstantSource(f"size{self._count}")
        symbol = self.env.create_symbol(example, source, DimDynamic.DYNAMIC)
        size = self.env.create_symintnode(symbol, hint=example, source=source)
        assert isinstance(size, torch.SymInt)
        self.shown_as[str(symbol)] = shown_as
        return size

    def _size(self, tensor: Tensor, dim: int, name: str | None, label: str) -> int | torch.SymInt:
        key, example = name or f"{label}.size({dim})", tensor.shape[dim]
        if self.given.setdefault(key, example) != example:
            raise ValueError(f"'{name}' is {example} in {label}, but was {self.given[key]} before")
        traced = self.instead.get(key, _INSTEAD_OF_ONE if example == 1 else example)
        if traced == 1:
            self._sizes[key] = 1
        elif key not in self._sizes:
            size = self._sizes[key] = self._symbol(traced, key)
            self.env.allow_one(size.node.expr)
            self.named_sizes |= {name: size} if name else {}
        return self._sizes[key]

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
