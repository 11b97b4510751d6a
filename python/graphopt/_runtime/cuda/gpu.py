"""All that the package asks of PyTorch's CUDA."""

import torch
from torch import Tensor

from graphopt._errors import Error


def current() -> torch.device:
    if not torch.cuda.is_available():
        raise Error("this library runs on a GPU, but PyTorch has none")
    return torch.device("cuda", torch.cuda.current_device())


def ordinal(device: torch.device) -> int | None:
    """None unless it is a GPU."""
    return device.index if device.type == "cuda" else None


def stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def empty(sizes: list[int], strides: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
