"""Adds an optimizer to a captured pair. The compiler makes a whole step of the two."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from graphopt._capture.document import Captured
from graphopt._capture.spelling import Json, unqualified
from graphopt._errors import Error, UnsupportedError
from graphopt._runtime import optimizers
from graphopt._runtime.optimizers import COUNT, RATES
from graphopt._torch import has_gradient_hooks, has_step_hooks, pytree, uncompiled


def loss_in(result: Any) -> Tensor:
    """Its `loss` field if it has one, and otherwise its first output."""
    if isinstance(result, Mapping) and "loss" in result:
        loss, what = result["loss"], "its 'loss'"
    elif hasattr(result, "loss") and result.loss is not None:
        loss, what = result.loss, "its 'loss'"
    else:
        loss, what = next(iter(pytree.tree_leaves(result)), None), "its first output"
    if not isinstance(loss, Tensor) or loss.ndim != 0 or not loss.is_floating_point():
        found = type(loss).__name__
        if isinstance(loss, Tensor):
            found = f"{unqualified(loss.dtype)}{[*loss.shape]}"
        raise Error(
            f"with an optimizer, the model must return a loss, a real 0-dim tensor, but {what} "
            f"is {found}"
        )
    return loss


class WholeStep:
    """Refuses, before the model is traced, whatever a library would not do as eager does."""

    def __init__(
        self, model: Callable[..., Any], optimizer: Optimizer, max_grad_norm: float | None
    ) -> None:
        model = uncompiled(model)
        self._trained = [*optimizers.trained_parameters(model, optimizer)]
        self._state = optimizers.optimizer_state(model, optimizer)
        if has_step_hooks(optimizer):
            raise UnsupportedError("the optimizer's step has a hook, or has been replaced")
        if any(group["differentiable"] for group in optimizer.param_groups):
            raise UnsupportedError("the optimizer is differentiable, which a whole step is not")
        if not torch.is_grad_enabled():
            raise Error("a whole step needs gradients, so it cannot be exported under no_grad")
        for each in self._trained:
            if each.parameter.is_complex():
                raise UnsupportedError(f"the optimizer has '{each.name}', which is complex")
            if has_gradient_hooks(each.parameter):
                raise UnsupportedError(f"'{each.name}' has a hook, which a step would not call")
        self._description: Json = {
            "groups": [
                _settings_of(group, optimizer)
                | {"parameters": [each.name for each in self._trained if each.group is group]}
                for group in optimizer.param_groups
            ]
        }
        if max_grad_norm is not None:
            if not 0 < max_grad_norm < math.inf:
                raise ValueError(f"max_grad_norm must be positive and finite, not {max_grad_norm}")
            self._description["max_grad_norm"] = float(max_grad_norm)

    def add_to(self, captured: Captured) -> None:
        document = captured.document
        self._check(document)
        captured.state = optimizers.joined(captured.state, self._state)
        inputs = document["forward"]["inputs"]
        # A call must refuse an argument that needs a gradient, but not such a parameter.
        python = document["metadata"]["python"]
        python["frozen"] = [n for n, entry in enumerate(inputs) if entry["role"] == "argument"]
        document["metadata"]["optimizer"] = self._description
        for graph in (document, *document.get("cases", ())):
            self._add_inputs(graph)

    def _check(self, document: Json) -> None:
        inputs = {entry["name"]: entry for entry in document["forward"]["inputs"]}
        gradients = document.get("backward", {}).get("gradients", ())
        differentiated = [inputs[gradient["input"]] for gradient in gradients]
        names = {each.name for each in self._trained}
        if not any(entry["label"] in names for entry in differentiated):
            raise Error("the loss has no gradient by any parameter of the optimizer")
        for entry in differentiated:
            if entry["role"] == "argument":
                raise UnsupportedError(
                    f"{entry['label']} needs a gradient, but a whole step returns none; detach it"
                )
        for entry in inputs.values():
            if "aliases" in entry:
                first, second = inputs[entry["aliases"]]["label"], entry["label"]
                if names & {first, second}:
                    raise UnsupportedError(
                        f"{first} and {second} share memory, and the optimizer writes to one of "
                        "them; to tie two weights, give both modules one Parameter"
                    )

    def _add_inputs(self, graph: Json) -> None:
        inputs = graph["forward"]["inputs"]
        types = {entry["label"]: entry.get("type") for entry in inputs}
        taken = set(re.findall(r'"name": "(optimizer\w*)"', json.dumps(graph)))

        def add(label: str, kind: Json) -> None:
            name = re.sub(r"\W", "_", label, flags=re.ASCII)
            while name in taken:
                name += "_"
            taken.add(name)
            inputs.append({"name": name, "type": kind, "label": label, "role": "buffer"})

        # The scalars lie on their parameter's device, and the rates on the first one's.
        rates = {"dtype": "float64", "sizes": [len(self._state[RATES])], "strides": [1]}
        add(RATES, types[self._trained[0].name] | rates)
        for each in self._trained:
            kind = types[each.name]
            for name in each.moments:
                add(each.label(name), kind)
            if each.moments:
                add(each.label(COUNT), kind | {"dtype": "float32", "sizes": [], "strides": []})


def _settings_of(group: dict[str, Any], optimizer: Optimizer) -> Json:
    """`foreach`, `fused` and `capturable` only choose among PyTorch's kernels."""
    shared = {"weight_decay": float(group["weight_decay"]), "maximize": bool(group["maximize"])}
    if isinstance(optimizer, SGD):
        return {
            "algorithm": "sgd",
            "momentum": float(group["momentum"]),
            "dampening": float(group["dampening"]),
            "nesterov": bool(group["nesterov"]),
        } | shared
    return {
        "algorithm": "adam",
        "betas": [*map(float, group["betas"])],
        "eps": float(group["eps"]),
        "amsgrad": bool(group["amsgrad"]),
        "decoupled_weight_decay": bool(group["decoupled_weight_decay"]),
    } | shared
