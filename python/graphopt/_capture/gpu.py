"""What changes when the graph that is captured is on a GPU."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphopt._capture.absent_attention import choosing_attention_without_gpu
from graphopt._capture.recurrent_cells import typing_recurrent_cells
from graphopt._torch import (
    Kernel,
    fp32_precision,
    is_cudnn_enabled,
    set_cudnn_enabled,
    wrapping_convolution_choice,
)


def gpu_among(values: Iterable[object]) -> torch.device | None:
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)


@contextlib.contextmanager
def _using_cudnn(is_enabled: bool) -> Iterator[None]:
    before = is_cudnn_enabled()
    set_cudnn_enabled(is_enabled)
    try:
        yield
    finally:
        set_cudnn_enabled(before)


@contextlib.contextmanager
def tracing_for_gpu(gpu: torch.device | None) -> Iterator[None]:
    """cuDNN's own ops for norms, RNNs, sampling and CTC keep state that a graph cannot describe.

    So they are traced as ATen's. A convolution still gets the layout that cuDNN would give it.
    """
    uses_cudnn = is_cudnn_enabled()

    def as_in_eager(choose: Kernel) -> Kernel:
        def choose_with_cudnn(*args: Any, **kwargs: Any) -> Any:
            with _using_cudnn(uses_cudnn):
                return choose(*args, **kwargs)

        return choose_with_cudnn

    with contextlib.ExitStack() as stack:
        if gpu:
            stack.enter_context(_using_cudnn(False))
            stack.enter_context(typing_recurrent_cells())
            stack.enter_context(
                wrapping_convolution_choice(as_in_eager)
                if torch.cuda.is_available()
                else choosing_attention_without_gpu()
            )
        yield


def numerics_flags() -> list[str]:
    """What PyTorch's own settings ask of a library for a GPU."""
    settings = {
        "--tf32-products": fp32_precision("cuda", "matmul") == "tf32",
        "--tf32-convolutions": fp32_precision("cuda", "conv") == "tf32",
        "--deterministic": torch.are_deterministic_algorithms_enabled(),
        "--deterministic-convolutions": torch.backends.cudnn.deterministic,
    }
    return [flag for flag, is_set in settings.items() if is_set]


def arch_of(gpu: torch.device | None, arch: str) -> str:
    if arch == "native" and gpu is not None and torch.cuda.is_available():
        return "sm_{}{}".format(*torch.cuda.get_device_capability(gpu))
    return arch
