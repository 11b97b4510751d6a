"""The optimizers that a library can run, and their state as the library's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from graphopt._errors import Error, UnsupportedError

PREFIX = "optimizer."
RATES = f"{PREFIX}lr"
COUNT = "step"


@dataclass(frozen=True)
class Trained:
    """A parameter that the optimizer updates whenever it has a gradient."""

    name: str
    parameter: Tensor
    group: dict[str, Any]
    moments: tuple[str, ...]  # the parts of its state that are shaped like itself

    def label(self, part: str) -> str:
        return f"{PREFIX}{self.name}.{part}"


def trained_parameters(model: object, optimizer: Optimizer) -> Iterator[Trained]:
    kind = type(optimizer)
    if kind not in (SGD, Adam, AdamW):
        raise UnsupportedError(
            f"the optimizer must be torch.optim's own SGD, Adam or AdamW, not "
            f"{kind.__module__}.{kind.__qualname__}"
        )
    named = model.named_parameters() if isinstance(model, nn.Module) else ()
    names, seen = {parameter: name for name, parameter in named}, set()
    for number, group in enumerate(optimizer.param_groups):
        if kind is SGD:
            moments = ["momentum_buffer"] if group["momentum"] != 0 else []
        else:
            moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        for parameter in group["params"]:
            if parameter not in names:
                raise Error(
                    f"group {number} of the optimizer has a tensor of shape {[*parameter.shape]} "
                    "that is not a parameter of the model"
                )
            if parameter in seen:
                raise Error(f"the optimizer has '{names[parameter]}' twice")
            seen.add(parameter)
            if parameter.requires_grad:
                yield Trained(names[parameter], parameter, group, tuple(moments))


def optimizer_state(model: object, optimizer: Optimizer) -> dict[str, Tensor]:
    """By label. The moments are the optimizer's own tensors, or zeros that take no memory."""
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    tensors = {RATES: torch.tensor(rates, dtype=torch.float64, device="cpu")}
    for each in trained_parameters(model, optimizer):
        parameter, state = each.parameter, optimizer.state.get(each.parameter, {})
        has_stepped = any(state.get(name) is not None for name in each.moments)
        for name in each.moments:
            zero = torch.zeros((), dtype=parameter.dtype, device="cpu")
            moment = state.get(name) if has_stepped else zero.expand(parameter.shape)
            if moment is None or (moment.dtype, moment.shape) != (zero.dtype, parameter.shape):
                raise Error(f"the optimizer has no '{name}' of the same type as '{each.name}'")
            tensors[each.label(name)] = moment
        if each.moments:
            # SGD has no count. A library keeps one, since the first step with momentum differs.
            count = float(state.get(COUNT, has_stepped))
            tensors[each.label(COUNT)] = torch.tensor(count, dtype=torch.float32, device="cpu")
    return tensors


def joined(model_state: dict[str, Tensor], state: dict[str, Tensor]) -> dict[str, Tensor]:
    if shared := model_state.keys() & state.keys():
        raise Error(f"the model has a tensor '{min(shared)}', which names the optimizer's state")
    return model_state | state
