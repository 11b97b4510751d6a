"""A library for a GPU, with the interface of _graphopt.Library."""

import ctypes
import functools
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from graphopt._runtime.cuda import abi, gpu
from graphopt._runtime.cuda.tensors import Layout, described, whole_storage

_MOST_PLANS = 64


@dataclass(frozen=True)
class Port:
    name: str
    of: int
    flags: int

    @property
    def is_saved(self) -> bool:
        return bool(self.flags & abi.SAVED)

    @property
    def is_state(self) -> bool:
        return bool(self.flags & (abi.PARAMETER | abi.BUFFER))


class _Plan:
    """Holds one reference to it."""

    def __init__(self, library: abi.Library, address: int) -> None:
        self.address = address
        weakref.finalize(self, library.release, address).atexit = False  # type: ignore[misc]
        plan = abi.Plan.from_address(address)
        self.arena_bytes, self.record_bytes = plan.arena_bytes, plan.record_bytes
        self.outputs = [*map(Layout.of, plan.outputs[: library.output_count])]
        self.tangents = [*map(Layout.of, plan.tangents[: library.tangent_count])]
        self.gradients = [*map(Layout.of, plan.gradients[: library.gradient_count])]


def _check(function: Any, *arguments: object) -> None:
    error = abi.Error()
    if status := function(*arguments, error):
        kind = IndexError if status == abi.BAD_INDEX else RuntimeError
        raise kind(error.value.decode(errors="replace"))


def _flagged(ports: Sequence[Port], flags: int) -> list[int]:
    return [n for n, port in enumerate(ports) if port.flags & flags]


class Library:
    # Autograd saves the arena, and the record that goes with it.
    state_count = 2

    def __init__(self, path: str) -> None:
        entry = ctypes.CDLL(path).graphopt_entry
        entry.restype = ctypes.POINTER(abi.Library)
        self._abi = library = entry().contents
        self.description: str = library.description.decode()
        self.inputs, self.outputs, self.tangents, self.gradients = (
            [
                Port(port.name.decode(errors="replace"), port.of, port.flags)
                for port in getattr(library, f"{kind}s")[: getattr(library, f"{kind}_count")]
            ]
            for kind in ("input", "output", "tangent", "gradient")
        )
        self.saved_inputs = _flagged(self.inputs, abi.SAVED)
        self.saved_outputs = _flagged(self.outputs, abi.SAVED)
        self.mutated = _flagged(self.inputs, abi.MUTATED)
        self._mutated_later = _flagged(self.inputs, abi.MUTATED_IN_BACKWARD)
        self._integers = _flagged(self.inputs, abi.INTEGER)
        self._differentiable = {port.of for port in self.tangents}
        unmovable = {*self._integers, *self.mutated, *self._mutated_later}
        self._scalars = [
            n for n in range(len(self.inputs)) if library.inputs[n].rank == 0 and n not in unmovable
        ]
        self._plans: dict[int, _Plan] = {}
        self._last: tuple[_Plan, torch.device] | None = None

    def stored_weight(self, input: int) -> Tensor | None:
        if not self._abi.weights or not (address := self._abi.weights[input]):
            return None
        port = self._abi.inputs[input]
        sizes, strides = port.example_shape[: port.rank], port.example_strides[: port.rank]
        copy = torch.empty_strided(sizes, strides, dtype=abi.DTYPES[port.dtype], device="cpu")
        ctypes.memmove(copy.data_ptr(), address, copy.nbytes)
        return copy.to(gpu.current())

    def call(self, *inputs: Any) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = _Step.apply(self, *inputs)
        return outputs

    def infer(self, *given: Any) -> tuple[Tensor, ...]:
        return self._forward(given)[:-2]

    def forward(self, *given: Any) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Any]:
        *outputs, arena, record = self._forward(given)
        ports = [torch.as_tensor(given[n]) for n in self.saved_inputs]
        ports += [whole_storage(outputs[n]) for n in self.saved_outputs]
        # A saved-tensor hook may give a tensor back with other strides, or in another dtype.
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        layouts = [(Layout.like(port), port.device) for port in ports] if has_hooks else None
        return tuple(outputs), (arena, record, *ports), layouts

    def _forward(self, given: Sequence[Any]) -> tuple[Tensor, ...]:
        if len(given) != len(self.inputs):
            raise TypeError(f"expected {len(self.inputs)} inputs, found {len(given)}")
        tensors = (x for x in given if isinstance(x, Tensor))
        device = next((x.device for x in tensors if gpu.ordinal(x.device) is not None), None)
        device = device or gpu.current()
        inputs = self._as_tensors(given, device)
        arrays = {"inputs": described(inputs, self._integers)}
        plan = self._obtain(self._abi.prepare, ctypes.addressof(arrays["inputs"]))
        outputs: list[Tensor] = []
        for n, layout in enumerate(plan.outputs):
            if layout.storage == abi.OWN_STORAGE:
                outputs.append(layout.allocate(device))
                continue
            base = (given if layout.storage == abi.INPUT_STORAGE else outputs)[layout.owner]
            outputs.append(layout.view(base if n in self._differentiable else base.detach()))
        arrays["outputs"] = described(outputs)
        arena = gpu.empty([plan.arena_bytes], [1], torch.uint8, device)
        record = torch.empty(plan.record_bytes, dtype=torch.uint8, device="cpu")
        self._run(self._abi.forward, plan, arrays, arena, record, self._abi.forward_is_random)
        return (*outputs, arena, record)

    def backward(
        self, saved: Sequence[Tensor], layouts: Any, tangents: Sequence[Tensor | None]
    ) -> tuple[Tensor, ...]:
        arena, record, *rest = saved
        if layouts:
            rest = [was.holding(x, place) for (was, place), x in zip(layouts, rest, strict=True)]
        device, record = arena.device, record.to("cpu", copy=True)
        # Backward overwrites the arena, so it gets a copy if the graph may run again.
        if torch._C._autograd._get_current_graph_task_keep_graph():
            arena = gpu.empty([len(arena)], [1], torch.uint8, device).copy_(arena)
        else:
            increment_version(arena)
        plan = self._obtain(self._abi.resume, record.data_ptr())
        by_input = dict(zip(self.saved_inputs, rest, strict=False))
        by_output = {
            n: plan.outputs[n].over(whole, int(whole.storage_offset()) * whole.itemsize)
            for n, whole in zip(self.saved_outputs, rest[len(by_input) :], strict=True)
        }
        inputs = self._as_tensors([by_input.get(n) for n in range(len(self.inputs))], device)
        dense = [
            layout.holding(t, device) for layout, t in zip(plan.tangents, tangents, strict=True)
        ]
        gradients = tuple(layout.allocate(device) for layout in plan.gradients)
        arrays = {
            "inputs": described(inputs, self._integers),
            "outputs": described([by_output.get(n) for n in range(len(self.outputs))]),
            "tangents": described(dense),
            "gradients": described(gradients),
        }
        self._run(self._abi.backward, plan, arrays, arena, record, self._abi.backward_is_random)
        increment_version([by_input[n] for n in self._mutated_later])
        return gradients

    def synchronize(self) -> None:
        if self._last is not None:
            plan, device = self._last
            _check(self._abi.synchronize, plan.address, abi.Call(stream=gpu.stream(device)))

    def _as_tensors(self, given: Sequence[Any], device: torch.device) -> list[Any]:
        inputs = list(given)
        for n in self._integers:
            if inputs[n] is not None:
                inputs[n] = torch.tensor(operator.index(inputs[n]), device="cpu")
        for port, value in zip(self.inputs, inputs, strict=True):
            if value is not None and not isinstance(value, Tensor):
                raise TypeError(f"input '{port.name}' must be a tensor, not {type(value).__name__}")
        # As in eager, a scalar on the CPU goes with tensors on any device.
        for n in self._scalars:
            if inputs[n] is not None and inputs[n].device != device:
                inputs[n] = inputs[n].to(device)
        return inputs

    def _obtain(self, function: Any, source: int) -> _Plan:
        found = ctypes.c_void_p()
        _check(function, source, ctypes.byref(found))
        address = found.value or 0
        if plan := self._plans.get(address):
            self._abi.release(address)
            return plan
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[address] = _Plan(self._abi, address)
        return plan

    def _run(
        self,
        function: Any,
        plan: _Plan,
        arrays: dict[str, Any],
        arena: Tensor,
        record: Tensor,
        is_random: bool,
    ) -> None:
        call = abi.Call(**{name: ctypes.addressof(array) for name, array in arrays.items()})
        call.arena, call.record = arena.data_ptr(), record.data_ptr()
        call.stream = gpu.stream(arena.device)
        # Drawn on the GPU, it follows torch.manual_seed and changes in each replay of a graph.
        if is_random:
            seed = gpu.empty([1], [1], torch.int64, arena.device).random_()
            call.device_seed = seed.data_ptr()
        self._last = plan, arena.device
        _check(function, plan.address, call)

    @functools.cached_property
    def constant_outputs(self) -> list[int]:
        return [n for n in range(len(self.outputs)) if n not in self._differentiable]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, *inputs: Any) -> tuple[Tensor, ...]:
        try:
            outputs, saved, ctx.layouts = library.forward(*inputs)
        finally:  # A call that fails may have written some of them.
            increment_version([x for n, x in enumerate(inputs) if n in library.mutated])
        ctx.library = library
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[n] for n in library.constant_outputs))
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("graphopt does not support double backward")
        library: Library = ctx.library
        tangents = [given[port.of] for port in library.tangents]
        found = library.backward(ctx.saved_tensors, ctx.layouts, tangents)
        gradients = dict(zip((port.of for port in library.gradients), found, strict=True))
        return (None, *map(gradients.get, range(len(library.inputs))))
