"""What a caller can see of one forward and backward pass."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.database import Function

_WIDE = dict.fromkeys((torch.bfloat16, torch.float16, torch.float32), torch.float64)
_WIDE[torch.complex64] = torch.complex128


@dataclass(frozen=True)
class Observation:
    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]  # as the call left them
    gradients: Sequence[Tensor | None]


def copy_of(tensor: Tensor, widened: bool = False, device: torch.device | None = None) -> Tensor:
    """With the same strides and offset, and the rest of its storage too."""
    plain = tensor.detach()
    if plain.layout is not torch.strided or plain.is_conj():
        copy = plain.clone()
    else:
        storage = plain.as_strided([plain.untyped_storage().nbytes() // plain.itemsize], [1], 0)
        storage = storage.to(device, _WIDE.get(plain.dtype) if widened else None, copy=True)
        copy = storage.as_strided(plain.shape, plain.stride(), plain.storage_offset()).detach()
    return copy.requires_grad_(tensor.requires_grad)


def _tangent(output: Tensor) -> Tensor:
    """Multiples of 1/32, so that every dtype gets the same numbers."""
    generator = torch.Generator().manual_seed(output.numel())
    return (torch.randint(-64, 64, output.shape, generator=generator) / 32).to(output)


def observe(function: Function, tensors: Sequence[Tensor], widened: bool = False) -> Observation:
    inputs = [copy_of(tensor, widened) for tensor in tensors]
    wanted = [n for n, x in enumerate(inputs) if x.requires_grad]
    outputs = function(*inputs)
    gradients: list[Tensor | None] = [None] * len(inputs)
    if roots := [y for y in outputs if y.requires_grad]:
        tangents = [_tangent(y) for y in roots]
        found = torch.autograd.grad(roots, [inputs[n] for n in wanted], tangents, allow_unused=True)
        for n, gradient in zip(wanted, found, strict=True):
            gradients[n] = gradient
    return Observation(outputs, inputs, gradients)


def separate(joint: Observation, parts: Sequence[Observation]) -> list[Observation]:
    """Splits what was seen of several samples together, into pieces that are as long as `parts`."""
    outputs, inputs, gradients = iter(joint.outputs), iter(joint.inputs), iter(joint.gradients)
    return [
        Observation(
            list(itertools.islice(outputs, len(part.outputs))),
            list(itertools.islice(inputs, len(part.inputs))),
            list(itertools.islice(gradients, len(part.inputs))),
        )
        for part in parts
    ]
