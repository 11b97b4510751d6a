"""PyTorch's tensors as arrays of DLTensor, and a plan's layouts as tensors."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import compute_required_storage_length

from graphopt._runtime.cuda import abi, gpu

_WORDS = ctypes.sizeof(abi.Tensor) // 8


@functools.lru_cache(maxsize=1024)
def _template(kinds: tuple[Any, ...]) -> Any:
    """All but the data pointers, which are all that changes in a steady step."""
    array = (abi.Tensor * max(len(kinds), 1))()
    for entry, kind in zip(array, kinds, strict=False):
        if kind is None:
            continue
        sizes, strides, offset, dtype, device, is_lazy = kind
        if is_lazy:
            raise RuntimeError("a conjugated or negated view must be resolved first")
        ordinal = gpu.ordinal(device)
        entry.device_type, entry.device_id = (
            (abi.CPU, 0) if ordinal is None else (abi.CUDA, ordinal)
        )
        entry.ndim, entry.dtype = len(sizes), abi.DTYPE_CODES.get(dtype, 255)
        entry.shape, entry.strides = ((ctypes.c_int64 * len(sizes))(*n) for n in (sizes, strides))
        entry.byte_offset = offset * dtype.itemsize
    return array


def described(tensors: Sequence[Tensor | None], integers: Sequence[int] = ()) -> Any:
    """`integers` are the positions of those that are on the host wherever the others are."""
    kinds = tuple(
        None
        if t is None
        else (t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.is_conj() or t.is_neg())
        for t in tensors
    )
    template = _template(kinds)
    array = type(template).from_buffer_copy(template)
    array.template = template  # It owns the sizes and strides.
    words = memoryview(array).cast("B").cast("Q")
    for n, tensor in enumerate(tensors):
        if tensor is not None and (first := tensor.data_ptr()):
            words[n * _WORDS] = first - words[(n + 1) * _WORDS - 1]
    for n in integers:
        array[n].device_type = abi.CPU
    return array


def whole_storage(output: Tensor) -> Tensor:
    """Backward may read more of its storage than an output that is a view shows."""
    elements = output.untyped_storage().nbytes() // output.itemsize
    return output if output.numel() == elements else output.detach().as_strided([elements], [1], 0)


@dataclass(frozen=True)
class Layout:
    sizes: list[int]
    strides: list[int]
    dtype: torch.dtype
    byte_offset: int
    storage: int
    owner: int
    storage_bytes: int

    @staticmethod
    def of(layout: abi.Layout) -> "Layout":
        tensor = layout.tensor
        sizes, strides = tensor.shape[: tensor.ndim], tensor.strides[: tensor.ndim]
        place = tensor.byte_offset, layout.storage, layout.owner, layout.storage_bytes
        return Layout(sizes, strides, abi.DTYPES[tensor.dtype], *place)

    @staticmethod
    def like(tensor: Tensor) -> "Layout":
        sizes, strides, offset = [*tensor.shape], [*tensor.stride()], int(tensor.storage_offset())
        elements = compute_required_storage_length(sizes, strides, offset)
        place = offset * tensor.itemsize, abi.OWN_STORAGE, 0, elements * tensor.itemsize
        return Layout(sizes, strides, tensor.dtype, *place)

    @functools.cached_property
    def _fills_storage(self) -> bool:
        last = sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))
        elements = 0 if 0 in self.sizes else last + 1
        return self.byte_offset == 0 and elements * self.dtype.itemsize == self.storage_bytes

    def allocate(self, device: torch.device) -> Tensor:
        if self._fills_storage:
            return gpu.empty(self.sizes, self.strides, self.dtype, device)
        return self.over(gpu.empty([self.storage_bytes], [1], torch.uint8, device), 0)

    def over(self, base: Tensor, base_bytes: int) -> Tensor:
        """In the storage of `base`, but with no tie to it that autograd sees."""
        offset = (base_bytes + self.byte_offset) // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=base.device)
        return tensor.set_(base.untyped_storage(), offset, self.sizes, self.strides)

    def view(self, base: Tensor) -> Tensor:
        is_input = self.storage == abi.INPUT_STORAGE
        base_bytes = int(base.storage_offset()) * base.itemsize if is_input else 0
        if base.dtype != self.dtype:
            return self.over(base, base_bytes)
        offset = (base_bytes + self.byte_offset) // base.itemsize
        return base.as_strided(self.sizes, self.strides, offset)

    def holding(self, tensor: Tensor | None, device: torch.device) -> Tensor:
        """The tensor in this layout. None is zeros."""
        if tensor is None:
            return self.allocate(device).zero_()
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if is_plain and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()):
            found = [*tensor.shape], [*tensor.stride()], tensor.dtype, tensor.device
            if found == (self.sizes, self.strides, self.dtype, device):
                return tensor
        # copy_ refuses to write an expanded dim, all of whose elements are one.
        unexpanded = tuple(slice(None if step else 1) for step in self.strides)
        copy = self.allocate(device)
        copy[unexpanded].copy_(tensor.to_dense()[unexpanded])
        return copy
