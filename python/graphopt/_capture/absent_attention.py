"""Chooses the kernel for scaled_dot_product_attention on a GPU that this machine lacks.

PyTorch asks the device. This chooses among the kernels that any GPU from sm_80 on has.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphopt._torch import (
    DispatchKey,
    cudnn_attention,
    efficient_attention,
    flash_attention,
    native_kernel,
    python_kernels,
)

_OP = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_ROW_BYTES = 16  # the kernels' alignment
_DEEPEST_ON_EVERY_GPU = 128  # for flash and cuDNN; sm_86 has no backward for some larger heads


def choosing_attention_without_gpu() -> AbstractContextManager[None]:
    """A kernel that is there already keeps the op whole, and then stays."""
    return python_kernels(_OP, {_COMPOSITE: _OP.py_kernels.get(_COMPOSITE, _attend)})


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    factors, mask = (query, key, value), attn_mask
    pytorchs_own = native_kernel(_OP, _COMPOSITE)
    if not query.is_cuda:
        return pytorchs_own(
            *factors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    depth = query.size(-1)
    if mask is None and cuda.flash_sdp_enabled() and query.dtype.itemsize == 2 and depth % 8:
        # PyTorch pads the heads for flash attention.
        padded = [torch.nn.functional.pad(x, (0, -depth % 8)) for x in factors]
        if depth == value.size(-1) and _can_be_fused(padded[0], padded[1], padded[2], enable_gqa):
            scale = 1 / math.sqrt(depth) if scale is None else scale
            settings = {"dropout_p": dropout_p, "is_causal": is_causal, "enable_gqa": enable_gqa}
            return _attend(*padded, scale=scale, **settings)[..., :depth]  # type: ignore[arg-type]
    if _can_be_fused(*factors, enable_gqa) and (mask is None or not is_causal):
        is_half = query.dtype.itemsize == 2 and query.size(3) == value.size(3)
        is_half = is_half and query.size(3) <= _DEEPEST_ON_EVERY_GPU
        is_half = is_half and (not is_causal or query.size(2) == key.size(2))
        trains = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (*factors, mask)
        )
        if cuda.flash_sdp_enabled() and is_half and mask is None:
            scale = 1 / math.sqrt(query.size(3)) if scale is None else scale
            return flash_attention(*factors, dropout_p, is_causal, scale=scale)[0]
        if cuda.mem_efficient_sdp_enabled() and query.size(1) == key.size(1):
            bias = None if mask is None else _aligned(_added(mask, query), query, key)
            return efficient_attention(*factors, bias, trains, dropout_p, is_causal, scale=scale)[0]
        if cuda.cudnn_sdp_enabled() and is_half and (mask is None or not mask.requires_grad):
            bias = None if mask is None else _added(mask, query)
            return cudnn_attention(*factors, bias, trains, dropout_p, is_causal, scale=scale)[0]
    with sdpa_kernel([SDPBackend.MATH] if cuda.math_sdp_enabled() else []):
        return pytorchs_own(
            *factors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def _can_be_fused(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    def has_wide_rows(x: Tensor) -> bool:
        return x.ndim == 4 and x.stride(3) == 1 and x.size(3) * x.itemsize % _ROW_BYTES == 0

    return (
        query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and all(
            x.dtype == query.dtype and has_wide_rows(x) and x.numel() > 0
            for x in (query, key, value)
        )
        and key.shape[:3] == value.shape[:3]
        and query.size(0) == key.size(0)
        and (query.size(1) == key.size(1) or (enable_gqa and query.size(1) % key.size(1) == 0))
    )


def _added(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, query.new_zeros(()), query.new_full((), -math.inf))


def _aligned(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The padding is the same for every length, so that a symbolic one gets no guard."""
    keys, multiple = key.size(2), _ROW_BYTES // 2
    bias = bias.expand(*bias.shape[:-1], keys)
    padded = torch.nn.functional.pad(bias, (0, multiple - keys % multiple)).contiguous()
    return padded[..., :keys].expand(*query.shape[:3], keys)
