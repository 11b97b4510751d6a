"""Does the same random things to a model and to its compiled twin, and compares all that shows."""

import contextlib
import copy
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import graphopt
from conformance.stateful.models import SLOTS, arguments
from conformance.stateful.routes import Route, Subject
from graphopt._native import extension

_LENGTH = 24
_TOLERANCE = 1e-9
_LOSSY_TOLERANCE = 1e-4  # of gradients, when a hook has rounded saved values to float32


def _reversed_strides(x: Tensor) -> Tensor:
    order = [*reversed(range(x.ndim))]
    return x.permute(order).contiguous().permute(order)


_HOOKS: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "no hooks": contextlib.nullcontext,
    "offloading hooks": lambda: save_on_cpu(pin_memory=True),
    "striding hooks": lambda: saved_tensors_hooks(lambda x: x.detach().clone(), _reversed_strides),
    "lossy hooks": lambda: saved_tensors_hooks(
        lambda x: (x.dtype, x.detach().float() if x.is_floating_point() else x.clone()),
        lambda packed: packed[1].to(packed[0]),
    ),
}
_OPTIMIZERS: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.02),
    "fused SGD": lambda weights: torch.optim.SGD(weights, 0.02, fused=True),
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, 0.02, fused=True),
    "foreach Adam": lambda weights: torch.optim.Adam(weights, 0.02, foreach=True),
}


def _halved(module: nn.Module, args: object, result: Tensor) -> Tensor:
    return result * 0.5


class Sequence:
    def __init__(self, route: Route, seed: int) -> None:
        self.log: list[str] = []
        self.calls = self.refusals = 0
        self._chance = random.Random(seed)
        self._model = route.new_model()
        self._eager, self._compiled = self._both = Subject(self._model), route.subject()
        self._models = [each.model for each in self._both if each.model is not None]
        self._has_backward = self._compiled.model is not None
        self._pending: list[tuple[list[Any], float]] = []  # both results of a call, and a tolerance
        self._arrays: dict[str, list[Any]] = {}
        self._undo: list[Callable[[], object]] = []

    def run(self) -> None:
        """Raises an AssertionError at the first difference."""
        weights = {self._call: 8, self._failing_call: 2, self._write: 4, self._step: 2}
        if self._has_backward:
            weights |= {self._backward: 5, self._change_model: 2, self._write_to_result: 1}
        for action in self._chance.choices([*weights], [*weights.values()], k=_LENGTH):
            action()
            expected = self._eager.state()
            found = self._compiled.state()
            _compare(found, {name: expected[name] for name in found})

    def _pick(self, *choices: Any) -> Any:
        self.log.append(str(choice := self._chance.choice(choices)))
        return choice

    def _call(self, bad_row: int | None = None) -> None:
        self.log.append("call")
        mode = self._pick(*["enable_grad"] * 4 * self._has_backward, "no_grad", "inference_mode")
        hooks = self._pick("no hooks", *_HOOKS) if mode == "enable_grad" else "no hooks"
        # Recomputing a model that has state gives other values each time.
        may_recompute = mode == "enable_grad" and not self._model.is_stateful
        recomputes = may_recompute and self._pick("plain", "checkpoint") == "checkpoint"
        seed = self._chance.getrandbits(32)

        def attempt(call: Callable[..., Any]) -> tuple[Any, Any]:
            args = arguments(seed)
            if bad_row is not None:
                args[1][bad_row] = SLOTS
            total = args[2].clone()
            with getattr(torch, mode)():
                try:
                    with _HOOKS[hooks]():
                        result = (
                            checkpoint(call, *args, use_reentrant=False)
                            if recomputes
                            else call(*args)
                        )
                except graphopt.Error:
                    raise
                except (IndexError, RuntimeError):
                    if bad_row is None:
                        raise
                    result = None
            assert args[2]._version > 0 or torch.equal(args[2], total), "a write moved no version"
            return result, args

        expected, expected_args = attempt(self._eager.call)
        self.calls += 1
        try:
            found, args = attempt(self._compiled.call)
        except graphopt.Error as refusal:
            # It has changed nothing, so eager can take its place.
            self.log.append(f"refused: {refusal}")
            self.refusals += 1
            if self._compiled.model is None or not self._undo:
                raise
            found, args = attempt(self._compiled.model)
        _compare((found, args), (expected, expected_args))
        if mode == "enable_grad" and expected is not None:
            assert [y.requires_grad for y in found] == [y.requires_grad for y in expected]
            tolerance = _LOSSY_TOLERANCE if hooks == "lossy hooks" else _TOLERANCE
            self._pending.append(([expected, found], tolerance))

    def _failing_call(self) -> None:
        self.log.append("with a bad index,")
        self._call(self._pick(0, -1))

    def _backward(self) -> None:
        if not self._pending:
            return
        self.log.append("backward")
        position = self._pick(*range(len(self._pending)))
        results, tolerance = self._pending[position]
        retains = self._pick("once", "once", "retaining") == "retaining"
        used = self._pick(slice(None), slice(1), slice(1, 2))
        if not retains:
            del self._pending[position]
        losses = [sum(y.cos().sum() for y in result[used]) for result in results]
        try:
            losses[0].backward(retain_graph=retains)
        except RuntimeError:  # What eager saved has been overwritten, so there is no right answer.
            self._pending.clear()
        else:
            self._compare_backward(losses[1], retains, tolerance)
        for ours, eagers in zip(*(m.parameters() for m in self._models[::-1]), strict=True):
            ours.grad = None if eagers.grad is None else eagers.grad.clone()

    def _compare_backward(self, loss: Any, retains: bool, tolerance: float) -> None:
        try:
            loss.backward(retain_graph=retains)
        except extension.Refused as refusal:
            # A checkpoint calls the library again, on inputs to which a hook gave other strides.
            if "expected strides" not in str(refusal) or "checkpoint" not in self.log:
                raise
            self.refusals += 1
            self._pending.clear()
        else:
            expected, found = ({n: p.grad for n, p in m.named_parameters()} for m in self._models)
            # One node gives zeros where eager's many give no gradient at all.
            zeros = {n: torch.zeros_like(g) for n, g in found.items() if g is not None}
            _compare(
                found, {n: zeros.get(n) if g is None else g for n, g in expected.items()}, tolerance
            )

    def _write_to_result(self) -> None:
        if self._pending and self._model.ending == 0:
            self.log.append("write to a result")
            for result in self._chance.choice(self._pending)[0]:
                result[0].mul_(2)

    def _weights(self) -> list[str]:
        parameters = dict(self._model.named_parameters())
        return [name for name in self._compiled.state() if name in parameters]

    def _step(self) -> None:
        make = _OPTIMIZERS[self._pick(*_OPTIMIZERS)]
        self._pending.clear()
        for each in self._both:
            weights = [each.state()[name] for name in self._weights()]
            for weight in weights:
                weight.grad = weight.detach().cos() if weight.grad is None else weight.grad
            optimizer = make(weights)
            optimizer.step()
            optimizer.zero_grad()

    def _write(self) -> None:
        self.log.append("write")
        name = self._pick(*(n for n, x in self._compiled.state().items() if x.is_floating_point()))
        how = self._pick("in place", "through .data", "to .data", "through NumPy", "old array")
        self._pending.clear()
        tensors = [each.state()[name] for each in self._both]
        if how == "old array" and name not in self._arrays:
            self._arrays[name] = [tensor.detach().numpy() for tensor in tensors]
            return
        for side, tensor in enumerate(tensors):
            if how == "in place":
                with torch.no_grad():
                    tensor.mul_(0.9)
            elif how == "through .data":
                tensor.data.view(-1)[-1] += 0.5
            elif how == "to .data":
                tensor.data = tensor.data * 0.8
            else:
                array = self._arrays[name][side] if how == "old array" else tensor.detach().numpy()
                array.flat[0] += 0.5

    def _change_model(self) -> None:
        self._pending.clear()
        how = self._pick("mode", "mode of", "hook on", "replace", "load", "untie", "undo", "undo")
        position = self._pick(*range(len(self._model.blocks)))
        if how == "undo":
            while self._undo:
                self._undo.pop()()
        for model in self._models:
            block: Any = model.blocks[position]
            if how == "mode":
                model.train(not model.training)
            elif how == "mode of":
                block.train(not block.training)
                self._undo.append(lambda model=model: model.train(model.training))  # type: ignore[misc]
            elif how == "hook on":
                self._undo.append(block.register_forward_hook(_halved).remove)
            elif how == "replace" and not block._forward_hooks:
                model.blocks[position] = copy.deepcopy(block)
                with torch.no_grad():
                    for weight in model.blocks[position].parameters():
                        weight.mul_(-1)
            elif how == "load":
                model.load_state_dict({name: x * 1 for name, x in model.state_dict().items()})
            elif how == "untie" and hasattr(block, "second"):
                block.second.weight = nn.Parameter(block.first.weight.detach() * 2)
                self._undo.append(lambda b=model.blocks, n=position: _tie(b[n]))  # type: ignore[misc]


def _tie(block: Any) -> None:
    block.second.weight = block.first.weight


def _compare(found: Any, expected: Any, tolerance: float = _TOLERANCE) -> None:
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
