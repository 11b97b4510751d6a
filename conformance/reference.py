"""Eager's answer to a sample, and how another answer is held against it."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.testing._comparison import default_tolerances

from conformance.database import Sample
from conformance.observation import Observation, copy_of, observe

# Where an answer is not close to eager's, it may be this many times as far from the answer in
# float64 as eager's is, or as the largest element's rounding is.
SLACK = 4
_NEARBY_SAMPLES = 8


class Reference:
    def __init__(self, sample: Sample, tolerance: float = 0, checks_aliasing: bool = False) -> None:
        """Raises whatever eager does. `tolerance` is a share of the largest element."""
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
                _assert_close_at_its_scale(ours, theirs)
            except AssertionError as error:
                if not self._is_as_accurate(name, ours, theirs):
                    return f"{name}: {' '.join(str(error).split())}"
        return None

    def _is_as_accurate(self, name: str, ours: Tensor, theirs: Tensor) -> bool:
        exact = self._exact.get(name)
        if exact is None or not _is_inexact(ours) or exact.shape != ours.shape:
            return False
        precision, scale = torch.finfo(ours.dtype).eps, _largest_finite(exact)
        ours, theirs, exact = _wide(ours), _wide(theirs), _wide(exact)
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())

        def is_within(eagers_error: float) -> bool:
            bound = SLACK * max(eagers_error, precision * scale) + self._tolerance * scale
            is_close = torch.isclose(ours, exact, rtol=0, atol=bound, equal_nan=True)
            return bool((is_close | is_same).all())

        return is_within(_largest_finite(theirs - exact)) or is_within(self._errors_nearby[name])

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        try:
            wide = observe(self.sample.function, self.sample.tensors, widened=True)
        except Exception:  # an argument may name the narrow dtype
            return {}
        return {name: tensor for name, tensor, _ in _pairs(wide, self.expected)}

    @functools.cached_property
    def _errors_nearby(self) -> defaultdict[str, float]:
        """Eager's usual error on inputs a few roundings away, since on its own it may be lucky."""
        generator = torch.Generator().manual_seed(0)
        errors = defaultdict(list)
        for _ in range(_NEARBY_SAMPLES):
            tensors = [_jittered(tensor, generator) for tensor in self.sample.tensors]
            try:
                seen = [observe(self.sample.function, tensors, wide) for wide in (False, True)]
            except Exception:  # the inputs may have left the op's domain
                continue
            for name, narrow, exact in _pairs(*seen):
                if _is_inexact(narrow) and narrow.shape == exact.shape:
                    errors[name].append(_largest_finite(_wide(narrow) - _wide(exact)))
        # Not the largest, which may come from a step in the function.
        return defaultdict(float, {name: sorted(each)[-2:][0] for name, each in errors.items()})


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


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest_finite(tensor: Tensor) -> float:
    return _wide(tensor).abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0


def _assert_close_at_its_scale(ours: Tensor, theirs: Tensor) -> None:
    """PyTorch's absolute tolerance is meant for values near 1, so it shrinks with smaller ones."""
    rtol, atol = default_tolerances(theirs.dtype)
    atol *= min(_largest_finite(theirs), 1)
    torch.testing.assert_close(
        ours, theirs, rtol=rtol, atol=atol, equal_nan=True, check_stride=False
    )


def _jittered(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return tensor
    copy = copy_of(tensor)
    storage = copy.detach().as_strided([copy.untyped_storage().nbytes() // copy.itemsize], [1], 0)
    steps = torch.randint(-4, 5, storage.shape, generator=generator).to(storage)
    storage *= 1 + steps * torch.finfo(tensor.dtype).eps
    return copy
