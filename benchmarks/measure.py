"""Measures a training step of one workload: its time, its memory, and the time to compile it."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import _graphopt
from workloads import WORKLOADS, Workload

Step = Callable[[], float]

M_MMAP_THRESHOLD = -3


def build(name: str) -> Workload:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, args = WORKLOADS[name]()
    return model.train(), args


def make_step(workload: Workload, system: str) -> Step:
    """The step returns the seconds that it took, freeing its gradients included."""
    model, args = workload
    parameters = list(model.parameters())
    options = {"fallback": False} if system == "graphopt" else None
    run = model
    if system != "eager":
        run = torch.compile(model, backend=system, dynamic=False, options=options)

    def step() -> float:
        start = time.perf_counter()
        run(*args).backward()
        for parameter in parameters:
            parameter.grad = None
        return time.perf_counter() - start

    return step


def step_times(name: str, systems: Sequence[str], seconds: float) -> dict[str, float]:
    """Medians. The systems take turns, so that a change in the machine's speed affects all."""
    workload = build(name)
    steps = {system: make_step(workload, system) for system in systems}
    for step in steps.values():
        for _ in range(3):
            step()
    gc.collect()
    samples: dict[str, list[float]] = {system: [] for system in systems}
    turns = 0
    deadline = time.perf_counter() + seconds * len(systems)
    while turns < 5 or time.perf_counter() < deadline:
        first = turns % len(systems)
        for system in (*systems[first:], *systems[:first]):
            end_of_turn = time.perf_counter() + 0.05
            samples[system].append(steps[system]())
            while time.perf_counter() < end_of_turn:
                samples[system].append(steps[system]())
        turns += 1
    return {system: statistics.median(times) for system, times in samples.items()}


def first_step_and_memory(name: str, system: str) -> tuple[float, int]:
    """The first step's seconds, and how many resident bytes later ones add at their peak.

    Call this in a process of its own.
    """
    step = make_step(build(name), system)
    first = step()

    # Start with nothing cached by either allocator, and keep malloc's fragments out of the count.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 64 << 10)
    gc.collect()
    libc.malloc_trim(0)
    _graphopt.trim_pool()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_resident_bytes()
    for _ in range(2):
        step()
    return first, _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10
