"""Checks and times the same work in several systems."""

import dataclasses
import gc
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# A step does the work once, and returns groups of tensors by which to check it.
Answer = Mapping[str, Sequence[Tensor]]
Step = Callable[[], Answer]
Figures = dict[str, float]

SECONDS_PER_TURN = 0.05
FEWEST_TURNS = 5


@dataclasses.dataclass(frozen=True)
class Settings:
    seconds: float  # of timing, for each system
    skipped: Collection[str] = ()

    def among(self, *systems: str) -> list[str]:
        return [system for system in systems if system not in self.skipped]


def compiled(function: Any, system: str, dynamic: bool = False, **options: object) -> Any:
    """`options` are graphopt's. It may leave nothing to libtorch."""
    if system == "eager":
        return function
    own = {"fallback": False, **options} if system == "graphopt" else None
    return torch.compile(function, backend=system.lower(), dynamic=dynamic, options=own)


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Relative to the size of what is expected."""
    # A weight that is not trained has no gradient.
    pairs = [(x, y) for x, y in zip(found, expected, strict=True) if y is not None]
    with torch.no_grad():
        errors = [(x.float() - y).norm() for x, y in pairs]
        sizes = [y.float().norm() for _, y in pairs]
        return float(torch.stack(errors).norm() / torch.stack(sizes).norm())


def check(system: str, found: Answer, expected: Answer, tolerances: Mapping[str, float]) -> None:
    """Ends the benchmark on a wrong answer, whose time would mean nothing."""
    for group, tolerance in tolerances.items():
        error = distance(found[group], expected[group])
        if not error <= tolerance:
            raise SystemExit(
                f"error: {system}'s {group} differ from eager's by {error:.2g}, "
                f"but may by at most {tolerance:.2g}"
            )


def seconds_for(action: Callable[[], object]) -> float:
    """Freeing what it returns counts too."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _wait_until_idle() -> None:
    """A pool's threads spin for a while after their work, which would slow the next system."""
    glance, deadline = 0.01, time.perf_counter() + 1
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(glance)
        if time.process_time() - before < glance / 10:
            return


def median_seconds(
    steps: Mapping[str, Step], seconds: float, have_own_threads: bool = False
) -> Figures:
    """The systems take turns, so that a change in the machine's speed affects all."""
    if seconds == 0:
        return {}
    systems = list(steps)
    for step in steps.values():
        step()
    gc.collect()
    samples: dict[str, list[float]] = {system: [] for system in systems}
    turns = 0
    deadline = time.perf_counter() + seconds * len(systems)
    with torch.compiler.set_stance("fail_on_recompile"):
        while turns < FEWEST_TURNS or time.perf_counter() < deadline:
            first = turns % len(systems)
            for system in (*systems[first:], *systems[:first]):
                if have_own_threads:
                    deadline += seconds_for(_wait_until_idle) + seconds_for(steps[system])
                end_of_turn = time.perf_counter() + SECONDS_PER_TURN * (
                    4 if have_own_threads else 1
                )
                while time.perf_counter() < end_of_turn:
                    samples[system].append(seconds_for(steps[system]))
            turns += 1
    return {system: statistics.median(times) for system, times in samples.items()}
