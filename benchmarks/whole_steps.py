"""A step that is exported with its optimizer, beside PyTorch's with fused AdamW."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graphopt
import measure
import memory
import training
from measure import Figures, Settings

# Each with its workload, and graphopt's memory budget. The peers keep their defaults.
CASES = {"smollm2": ("smollm2", 1.0), "smollm2/budget-0.8": ("smollm2", 0.8)}
CHECKED_STEPS = 3
# Adam moves a weight by the whole rate even if its gradient is only rounding error.
TOLERANCES = {"losses": 2e-3, "updates": 3e-2}


def _adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


class _InPyTorch:
    """Compiles at once. `start` then begins a run, from the workload's own weights."""

    def __init__(self, name: str, system: str) -> None:
        self._model, self._args = training.build(name)
        self._run = measure.compiled(self._model, system)
        self._run(*self._args).backward()
        self._model.zero_grad()
        self.bytes_before_start = sum(parameter.nbytes for parameter in self._model.parameters())

    def start(self) -> None:
        self._optimizer = _adamw(self._model)

    def step(self) -> measure.Answer:
        loss = self._run(*self._args)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {"losses": [loss.detach()]}

    def weights(self) -> Mapping[str, Tensor]:
        return dict(self._model.named_parameters())


class _InLibrary:
    """The same for a library, which needs no model and holds nothing until it is loaded."""

    bytes_before_start = 0

    def __init__(self, name: str, memory_budget: float) -> None:
        model, self._args = training.build(name)
        self._folder = tempfile.TemporaryDirectory()
        graph, self._path = (Path(self._folder.name, x) for x in ("in.json", "out.so"))
        graphopt.export(model, self._args, graph, optimizer=_adamw(model))
        graphopt.compile(graph, self._path, memory_budget=memory_budget, flags=["--no-fallback"])

    def start(self) -> None:
        self._library: Any = graphopt.load(self._path)
        self._folder.cleanup()

    def step(self) -> measure.Answer:
        return {"losses": [self._library(*self._args)]}

    def weights(self) -> Mapping[str, Tensor]:
        return dict(self._library.weights)


Run = _InPyTorch | _InLibrary


def _prepare(case: str, system: str) -> Run:
    name, memory_budget = CASES[case]
    return _InLibrary(name, memory_budget) if system == "graphopt" else _InPyTorch(name, system)


def _first_losses(run: Run) -> list[Tensor]:
    return [run.step()["losses"][0] for _ in range(CHECKED_STEPS)]


def _checker(case: str) -> Callable[[str, Run, list[Tensor]], None]:
    """Holds a run's first losses, and what those steps did to its weights, against eager's."""
    eager = _prepare(case, "eager")
    initial = {label: weight.detach().clone() for label, weight in eager.weights().items()}

    def answer(run: Run, losses: list[Tensor]) -> measure.Answer:
        weights = run.weights()
        return {"losses": losses, "updates": [weights[k].detach() - x for k, x in initial.items()]}

    eager.start()
    expected = answer(eager, _first_losses(eager))
    return lambda system, *run: measure.check(system, answer(*run), expected, TOLERANCES)


def peak_bytes(case: str, settings: Settings) -> Figures:
    """The parameters and the optimizer's state count, and for graphopt the library's code too."""
    check = _checker(case)

    def peak_of(system: str) -> float:
        run = _prepare(case, system)
        before = memory.restart_peak()
        run.start()
        memory.restart_peak()
        losses = _first_losses(run)
        peak = memory.peak_resident_bytes() - before + run.bytes_before_start
        check(system, run, losses)
        return peak

    return {system: peak_of(system) for system in settings.among(*training.SYSTEMS)}


def times(case: str, settings: Settings) -> Figures:
    check = _checker(case)
    # Building a workload resets torch.compile, so Inductor's comes last.
    systems = settings.among("eager", "graphopt", "Inductor")
    runs = {system: _prepare(case, system) for system in systems}
    for system, run in runs.items():
        run.start()
        check(system, run, _first_losses(run))
    return measure.median_seconds({s: run.step for s, run in runs.items()}, settings.seconds)
