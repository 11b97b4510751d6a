"""What changes when the graph that is captured is on a GPU."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphopt._torch import fp32_precision, is_cudnn_enabled, set_cudnn_enabled


def gpu_among(values: Iterable[object]) -> torch.device | None:
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)


@contextlib.contextmanager
def tracing_without_vendor_ops(on_gpu: bool) -> Iterator[None]:
    """On a GPU, PyTorch would pick attention and batch norm kernels of its own while it traces."""
    if not on_gpu:
        yield
        return
    uses_cudnn = is_cudnn_enabled()
    set_cudnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        set_cudnn_enabled(uses_cudnn)


def cuda_flags(gpu: torch.device | None, arch: str) -> list[str]:
    """What PyTorch's own settings ask of a library for this GPU."""
    if arch == "native" and gpu is not None and torch.cuda.is_available():
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability(gpu))
    flags = [f"--arch={arch}"]
    for kind, op in (("products", "matmul"), ("convolutions", "conv")):
        if fp32_precision("cuda", op) == "tf32":
            flags.append(f"--tf32-{kind}")
    return flags
