"""Counts the sites of the standard patterns from an eager run of a model's modules."""

import collections
import re
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from conformance.families import Batch

# By pattern, and then by the path of the module that has the site.
Sites = dict[str, collections.Counter[str]]

_GATED = ("gate_proj", "gate_up_proj", "wi_0", "weights_in", "Wi")


class _Sums(TorchFunctionMode):
    """Remembers each sum of two tensors of one shape."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_sum = getattr(func, "__name__", "").strip("_") in ("add", "iadd", "radd")
        if is_sum and all(isinstance(x, Tensor) and x.shape == result.shape for x in args):
            self.sums.append(result)
        return result


def _kind_of(module: nn.Module) -> str | None:
    name = type(module).__name__
    if re.search("RMSNorm|T5LayerNorm", name):
        return "rms_norm"
    if name.endswith("LayerNorm"):
        return "layer_norm"
    if any(hasattr(module, attribute) for attribute in _GATED):
        return "gated"
    inner = [x for x in module.modules() if "Attention" in type(x).__name__]
    return "attention" if inner == [module] else None


def _has_projected_loss(model: Any) -> bool:
    """Logits that are scaled, capped or averaged on their way to the loss are another formula."""
    scales = ("logit_scale", "logits_scaling", "final_logit_softcapping")
    return not any(getattr(model.config, name, None) for name in scales)


def count(model: nn.Module, batch: Batch) -> Sites:
    sites: Sites = collections.defaultdict(collections.Counter)
    paths, running, sums = {x: path for path, x in model.named_modules()}, [], _Sums()

    def enter(module: nn.Module, args: Any) -> None:
        running.append(paths[module])
        if kind := _kind_of(module):
            sites[kind][paths[module]] += 1
            if kind.endswith("norm") and any(args[0] is total for total in sums.sums):
                sites[f"add_{kind}"][paths[module]] += 1

    def leave(*_: object) -> None:
        running.pop()

    def watch_functions(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code.co_name == "apply_rotary_pos_emb":
            sites["rotary"][running[-1]] += 1 if isinstance(result, Tensor) else len(result)

    hooks = [x.register_forward_pre_hook(enter) for x in paths]
    hooks += [x.register_forward_hook(leave) for x in paths]
    sys.setprofile(watch_functions)
    try:
        with torch.no_grad(), sums:
            model(**batch)
    finally:
        sys.setprofile(None)
        for hook in hooks:
            hook.remove()
    if _has_projected_loss(model):
        sites["linear_cross_entropy"][""] += 1
    return sites
