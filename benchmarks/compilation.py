"""Measures compile times, with empty caches."""

import multiprocessing
import os
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import graphopt
import measure
import training
import workloads
from measure import Figures, Settings

COMMAND_REPEATS = 3


def times(name: str, settings: Settings) -> Figures:
    """The first step of each system, once, and the command line on the exported pair."""
    backends = ["graphopt"]
    if "Inductor" not in settings.skipped:
        backends += ["Inductor", "aot_eager"]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    figures = {}
    for backend in backends:
        with tempfile.TemporaryDirectory() as caches, ProcessPoolExecutor(1, context) as process:
            figures[backend] = process.submit(_first_step, name, backend, caches).result()
    return figures | _command_seconds({"command": training.build(name)})


def times_by_depth(_name: str, _settings: Settings) -> Figures:
    return _command_seconds({f"{layers} layers": workloads.llama(layers) for layers in (4, 40)})


def _first_step(name: str, backend: str, caches: str) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{caches}/inductor"
    os.environ["GRAPHOPT_CACHE_DIR"] = f"{caches}/graphopt"
    return measure.seconds_for(training.make_step(training.build(name), backend))


def _command_seconds(models: Mapping[str, workloads.Workload]) -> Figures:
    samples: dict[str, list[float]] = {label: [] for label in models}
    with tempfile.TemporaryDirectory() as folder:
        for label, (model, args) in models.items():
            graphopt.export(model, args, Path(folder, f"{label}.json"))
        for _ in range(COMMAND_REPEATS):
            for label in models:
                samples[label].append(_cold_command(Path(folder, f"{label}.json")))
    return {label: statistics.median(found) for label, found in samples.items()}


def _cold_command(graph: Path) -> float:
    command = ["graphopt", graph, "-o", graph.with_suffix(".so"), "--quiet", "--no-fallback"]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "GRAPHOPT_CACHE_DIR": cache}
        return measure.seconds_for(lambda: subprocess.run(command, env=environment, check=True))
