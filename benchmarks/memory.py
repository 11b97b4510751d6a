"""Measures how far a training step raises the resident set."""

import ctypes
import gc
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import measure
import training
from graphopt._native import extension

# malloc then maps each tensor by itself, which keeps its fragments out of the count.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(64 << 10)}


def peak_bytes(name: str, settings: measure.Settings) -> measure.Figures:
    workload = training.build(name)
    steps = {s: training.make_step(workload, s) for s in settings.among(*training.SYSTEMS)}
    training.check(workload, steps)
    return {system: _rise_during(step) for system, step in steps.items()}


class _WithLogits(nn.Module):
    """Returns what the language model does, as when that itself is compiled."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Any:
        return self.model(inputs, labels=labels)


def peak_bytes_with_logits(name: str, settings: measure.Settings) -> measure.Figures:
    workload = model, args = training.build(name)
    whole = _WithLogits(model.get_submodule("model"))

    def step_in(system: str) -> measure.Step:
        run = measure.compiled(whole, system)

        def step() -> measure.Answer:
            result = run(*args)  # Its logits live through backward, as in a training loop.
            return training.step_of(lambda: result.loss, (), [*model.parameters()])()

        return step

    steps = {system: step_in(system) for system in settings.among(*training.SYSTEMS)}
    training.check(workload, steps)
    return {system: _rise_during(step) for system, step in steps.items()}


def _rise_during(step: measure.Step) -> int:
    before = restart_peak()
    for _ in range(2):
        step()
    return peak_resident_bytes() - before


def restart_peak() -> int:
    """Returns the bytes that are resident with nothing cached by either allocator."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    extension.trim_pool()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return peak_resident_bytes()


def peak_resident_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10
