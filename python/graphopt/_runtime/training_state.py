"""graphopt.save and graphopt.restore: move a training run between PyTorch and a library."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from graphopt._errors import Error
from graphopt._files import Output, replace_files
from graphopt._fx.safetensors import contents_of, header_of, read_safetensors
from graphopt._runtime import optimizers
from graphopt._runtime.optimizers import COUNT, PREFIX, RATES, Trained
from graphopt._subclasses import plain_parts
from graphopt._torch import uncompiled


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Writes the parameters, the buffers and the optimizer's state as one safetensors file.

    Each tensor has the label that it has in a library, which can load the file.
    """
    tensors = _state_of(model, optimizer)
    header = header_of(tensors, {"format": "pt"})

    def write(file: BinaryIO) -> None:
        file.write(header)
        file.writelines(contents_of(tensors))

    replace_files([Output(Path(path), write)])


@torch.no_grad()
def restore(
    source: str | os.PathLike[str] | Mapping[str, Tensor],
    model: nn.Module,
    optimizer: Optimizer | None = None,
) -> None:
    """Copies a library's state into `model`, and into `optimizer` with its learning rates.

    `source` is a file that a library or `save` wrote, or a loaded library's `weights`. If it does
    not fit them, nothing is changed.
    """
    if isinstance(source, Mapping):
        tensors, name = source, "the state"
    else:
        tensors, name = read_safetensors(Path(source))[1], os.fspath(source)
    # A .pt2 file also stores the tensors that are plain attributes, which are not state.
    tensors = {label: x for label, x in tensors.items() if not _is_attribute(model, label)}
    _check_fits(tensors, name, _state_of(model, optimizer), has_optimizer=optimizer is not None)
    if optimizer is not None:
        trained = [*optimizers.trained_parameters(uncompiled(model), optimizer)]
        states = [_state_in(tensors, each, optimizer) for each in trained]
        for each, state in zip(trained, states, strict=True):
            optimizer.state.pop(each.parameter, None)
            if state:
                optimizer.state[each.parameter] = state
        for group, rate in zip(optimizer.param_groups, tensors[RATES].tolist(), strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
    for label, tensor in _state_of(model, None).items():
        unexpanded = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor[unexpanded].copy_(tensors[label][unexpanded])


def _state_of(model: nn.Module, optimizer: Optimizer | None) -> dict[str, Tensor]:
    module = uncompiled(model)
    if not isinstance(module, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
    named = (*module.named_parameters(), *module.named_buffers())
    tensors = {label: part for name, tensor in named for label, part in plain_parts(name, tensor)}
    if optimizer is None:
        return tensors
    return optimizers.joined(tensors, optimizers.optimizer_state(module, optimizer))


def _is_attribute(model: nn.Module, label: str) -> bool:
    path, _, name = label.rpartition(".")
    module: Any = uncompiled(model)
    try:
        return isinstance(vars(module.get_submodule(path)).get(name), Tensor)
    except AttributeError:
        return False


def _check_fits(
    found: Mapping[str, Tensor], name: str, expected: dict[str, Tensor], has_optimizer: bool
) -> None:
    def described(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}{[*tensor.shape]}"

    def owner(label: str) -> str:
        return "the optimizer" if label.startswith(PREFIX) else "the model"

    for label, tensor in expected.items():
        if label not in found:
            raise Error(f"{name} lacks '{label}', which {owner(label)} has")
        if described(found[label]) != described(tensor):
            raise Error(
                f"'{label}' is {described(found[label])} in {name}, but {owner(label)} has "
                f"{described(tensor)}"
            )
    for label in found:
        if label not in expected and (has_optimizer or not label.startswith(PREFIX)):
            raise Error(f"{name} has '{label}', for which {owner(label)} has no place")


def _state_in(
    tensors: Mapping[str, Tensor], trained: Trained, optimizer: Optimizer
) -> dict[str, Tensor]:
    """As torch.optim keeps it: there is none before the parameter's first step."""
    if not trained.moments or (count := tensors[trained.label(COUNT)]) == 0:
        return {}
    parameter, group, state = trained.parameter, trained.group, {}
    if not isinstance(optimizer, SGD):
        device = parameter.device if group["capturable"] or group["fused"] else "cpu"
        state[COUNT] = count.to(device, copy=True)
    for name in trained.moments:
        state[name] = torch.empty_like(parameter).copy_(tensors[trained.label(name)])
    return state
