"""Finds the tensors whose layout can change what a traced model computes or writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from graphopt._capture.effects import storages_of
from graphopt._capture.layouts import (
    ALWAYS_ROW_MAJOR,
    MAY_BE_VIEW,
    READS_STRIDES,
    Call,
    is_row_major,
    tensors_in,
)

_READS_LAYOUT = READS_STRIDES | {
    *("as_strided_copy", "storage_offset", "dim_order", "data_ptr", "is_set_to", "resize_"),
    *("sym_stride", "sym_storage_offset", "sym_is_contiguous", "_reshape_alias", "resize_as_"),
}
_MAKES_NEW = {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}


@dataclass
class Run:
    """What one call of a model did."""

    calls: Sequence[Call]
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]  # with what it assigned
    last_writes: Mapping[StorageWeakRef, int]  # as places in `calls`


@dataclass
class LayoutUses:
    depends_on_inputs: bool
    # The sizes at whose being 1 a layout that matters may not be the traced one.
    sizes: list[int | torch.SymInt]


def layout_uses(run: Run) -> LayoutUses:
    deciding: dict[int, Tensor] = {}
    has_other_format = False
    for place, call in reversed([*enumerate(run.calls)]):
        memory_format = call.kwargs.get("memory_format", torch.preserve_format)
        follows = bool(deciding) and any(id(x) in deciding for x in tensors_in(call.result))
        is_anew = call.name in ALWAYS_ROW_MAJOR | _MAKES_NEW or (
            _always_copies(call) and memory_format is not torch.preserve_format
        )
        looks = call.name in _READS_LAYOUT or _is_sharing_seen(run, place)
        if looks or (follows and not is_anew):
            deciding |= {id(x): x for x in call.operands}
            has_other_format |= memory_format in (torch.channels_last, torch.channels_last_3d)
    tensors = [x for x in deciding.values() if x.layout is torch.strided]
    # What is row-major at the example's sizes is so at 1 too.
    is_plain = not has_other_format and all(_is_known(x) and is_row_major(x) for x in tensors)
    return LayoutUses(
        depends_on_inputs=not set(storages_of(run.inputs)).isdisjoint(storages_of(tensors)),
        sizes=[] if is_plain else [size for x in tensors for size in x.shape],
    )


def _is_known(tensor: Tensor) -> bool:
    numbers = (*tensor.shape, *tensor.stride())
    return all(n.node.has_hint() for n in numbers if isinstance(n, torch.SymInt))


def _always_copies(call: Call) -> bool:
    return call.name == "clone" or call.name.endswith("_like") or call.kwargs.get("copy") is True


def _is_sharing_seen(run: Run, place: int) -> bool:
    """Whether the call gives a view or a copy as the strides allow, and a write can tell which."""
    call = run.calls[place]
    has_format = "memory_format" in call.kwargs and not _always_copies(call)
    if not (has_format or call.name in MAY_BE_VIEW - {"to"}) or not isinstance(call.result, Tensor):
        return False
    source = call.operands[0]
    if all(run.last_writes.get(s, -1) <= place for s in storages_of((source, call.result))):
        return False
    storage = storages_of(source)
    if call.result is source or not set(storages_of(run.inputs)).isdisjoint(storage):
        return True
    # No write can tell if the source's elements are only reached through the result from here on.
    derived = {id(call.result)}

    def reaches_source(tensors: Sequence[Tensor]) -> bool:
        return any(id(x) not in derived and storages_of(x) == storage for x in tensors)

    for later in run.calls[place + 1 :]:
        if reaches_source(later.operands):
            return True
        derived.update(map(id, tensors_in(later.result)))
    return reaches_source(run.results)
