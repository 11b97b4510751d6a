"""Eager's answer to a sample, and how another answer is held against it."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from conformance.database import Sample
from conformance.observation import Observation, observe

# Where an answer is not close to eager's, it may be this many times as far from the answer in
# float64 as eager's is, or as the largest element's rounding is.
SLACK = 4


class Reference:
    def __init__(self, sample: Sample, tolerance: float = 0, checks_aliasing: bool = False) -> None:
        """Raises whatever eager does. `tolerance` is a share of the largest element, or of 1."""
        self.sample, self._tolerance, self._checks_aliasing = sample, tolerance, checks_aliasing
        state = torch.get_rng_state()
        self.expected = observe(sample.function, sample.tensors)
        is_random = not torch.equal(state, torch.get_rng_state())
        self.has_fixed_values = not is_random and not sample.is_uninitialized

    def type_fault(self, found: Observation) -> str | None:
        if len(found.outputs) != len(self.expected.outputs):
            return f"{len(found.outputs)} outputs, not {len(self.expected.outputs)}"
        for name, ours, theirs in _pairs(found, self.expected):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                return f"{name} is {_type(ours)}, not {_type(theirs)}"
        return None

    def stride_fault(self, found: Observation) -> str | None:
        for n, (ours, theirs) in enumerate(zip(found.outputs, self.expected.outputs, strict=True)):
            if theirs.layout is torch.strided and theirs.numel() > 0:
                strides = [strides_that_matter(t.shape, t.stride()) for t in (ours, theirs)]
                if strides[0] != strides[1]:
                    return f"output {n} has strides {ours.stride()}, not {theirs.stride()}"
        if self._checks_aliasing and _aliases(found) != _aliases(self.expected):
            return f"the storages are {_aliases(found)}, not {_aliases(self.expected)}"
        return None

    def value_fault(self, found: Observation) -> str | None:
        if not self.has_fixed_values:
            return None
        for name, ours, theirs in _pairs(found, self.expected):
            try:
                torch.testing.assert_close(ours, theirs, equal_nan=True, check_stride=False)
            except AssertionError as error:
                exact = self._exact.get(name)
                if exact is None or not _is_as_accurate(ours, theirs, exact, self._tolerance):
                    return f"{name}: {' '.join(str(error).split())}"
        return None

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        try:
            wide = observe(self.sample.function, self.sample.tensors, widened=True)
        except Exception:  # an argument may name the narrow dtype
            return {}
        return {name: tensor for name, tensor, _ in _pairs(wide, self.expected)}


def strides_that_matter(sizes: torch.Size | list[int], strides: tuple[int, ...]) -> list[int]:
    return [stride for size, stride in zip(sizes, strides, strict=True) if size != 1]


def _aliases(seen: Observation) -> list[int]:
    """For each input and output that has elements, the first that shares its storage."""
    storages = [x.untyped_storage().data_ptr() for x in (*seen.inputs, *seen.outputs) if x.numel()]
    return [storages.index(storage) for storage in storages]


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _pairs(a: Observation, b: Observation) -> Iterator[tuple[str, Tensor, Tensor]]:
    for kind, ours, theirs in (("output", a.outputs, b.outputs), ("input", a.inputs, b.inputs)):
        for n, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            yield f"{kind} {n}", x.detach(), y.detach()
    for n, (dx, dy) in enumerate(zip(a.gradients, b.gradients, strict=True)):
        # A gradient that autograd leaves out is zero.
        if (either := dy if dx is None else dx) is not None:
            zeros = torch.zeros_like(either)
            yield f"gradient {n}", zeros if dx is None else dx, zeros if dy is None else dy


def _is_as_accurate(ours: Tensor, theirs: Tensor, exact: Tensor, tolerance: float) -> bool:
    if not (ours.is_floating_point() or ours.is_complex()) or exact.shape != ours.shape:
        return False
    precision = torch.finfo(ours.dtype).eps
    wide = torch.complex128 if ours.is_complex() else torch.float64
    ours, theirs, exact = (tensor.to_dense().to(wide) for tensor in (ours, theirs, exact))

    def largest_finite(tensor: Tensor) -> float:
        return tensor.abs().nan_to_num(0, 0, 0).max().item()

    bound = SLACK * max(largest_finite(theirs - exact), precision * largest_finite(exact))
    bound += tolerance * max(largest_finite(exact), 1)
    is_close = torch.isclose(ours, exact, rtol=0, atol=bound, equal_nan=True)
    return bool((is_close | (ours == theirs) | (ours.isnan() & theirs.isnan())).all())
