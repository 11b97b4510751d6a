"""Models a training step on more cores than this machine has.

A library runs each of its simulated threads' shares in turn, with a stopwatch. A step then takes as
long as its busiest thread. Contention for memory is not modelled.
"""

import dataclasses
import os
from unittest import mock

import torch

import full_width
import measure
import roofline
import training

THREADS = 64
FORK_SECONDS = 5e-6  # a guess at starting and joining that many threads, which have been spinning
REPEATS = 3  # of which each step's fastest counts, since one interrupt would delay all threads
CASES = {"smollm2": lambda: full_width.smollm2(8, 512), "minilm": lambda: full_width.minilm(32)}


@dataclasses.dataclass(frozen=True)
class Part:
    """All calls of one kernel or routine."""

    alone: roofline.Row
    divided: roofline.Row

    @property
    def modelled(self) -> float:
        return self.divided.span + self.divided.forks * FORK_SECONDS

    @property
    def lost(self) -> float:
        return self.modelled - self.alone.seconds / THREADS

    @property
    def imbalance(self) -> float:
        return self.divided.span * THREADS / self.divided.seconds - 1

    @property
    def repeated(self) -> float:
        """Work that dividing adds, such as packing an operand in several threads."""
        return self.divided.seconds / self.alone.seconds - 1


def divide(case: str) -> list[Part]:
    torch.manual_seed(0)
    torch.compiler.reset()
    step = training.make_step(CASES[case](), "graphopt")

    def run_on(threads: int) -> tuple[measure.Answer, list[roofline.Row]]:
        with mock.patch.dict(os.environ, GRAPHOPT_SIMULATED_THREADS=str(threads)):
            torch.manual_seed(0)
            return step(), sorted(
                roofline.trace(step, REPEATS, min), key=lambda x: (x.library, x.name)
            )

    (expected, alone), (found, divided) = run_on(1), run_on(THREADS)
    measure.check(f"{THREADS} threads", found, expected, {"losses": 1e-5, "gradients": 1e-4})
    return [*map(Part, alone, divided)]


def times(case: str, _settings: measure.Settings) -> measure.Figures:
    parts = divide(case)
    return {
        "perfect division": sum(part.alone.seconds for part in parts) / THREADS,
        "modelled": sum(part.modelled for part in parts),
    }
