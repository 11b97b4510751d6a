"""Measures how far a training step raises the resident set."""

import ctypes
import gc
import re
from pathlib import Path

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


def _rise_during(step: measure.Step) -> int:
    # Start with nothing cached by either allocator.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    extension.trim_pool()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_resident_bytes()
    for _ in range(2):
        step()
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10
