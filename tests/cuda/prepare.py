"""Builds the CUDA target's test libraries and checks them on the emulation, or gathers a trial."""

import argparse
import contextlib
import copy
import functools
import json
import logging
import os
import pickle
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path

import torch

import comparison
import graphopt
import kit
import machines
import small_workloads
import workloads
from conformance.isolation import isolated
from conformance.merging import merged
from conformance.observation import copy_of
from conformance.random_run import runnable
from functions import FUNCTIONS, SYMBOLIC
from graphopt._cli import run_cli
from limits import BEHAVIOURS

PROGRAMS_PER_LIBRARY = 20


class Preparer:
    def __init__(self, folder, arch):
        self.folder, self.arch = folder, arch

    def graph(self, name):
        return self.folder / (re.sub(r"\W+", "-", name.replace("torch.", "")) + ".json")

    def build(self, title, kind, *arguments):
        torch.manual_seed(0)
        getattr(self, kind)(title, *arguments)

    def compile(self, graph, *flags):
        library = graph.with_suffix(".so")
        run_cli([graph, "-o", library, "--quiet", "--target=cuda", f"--arch={self.arch}", *flags])
        graph.unlink()

    def add(self, graph, kind, arguments, *flags):
        self.compile(graph, *flags)
        graph.with_suffix(".case").write_bytes(pickle.dumps((kind, arguments)))

    def function(self, title, name, is_symbolic):
        function, make_arguments = FUNCTIONS[name]
        tensors = [x.clone() if x._is_view() else x for x in make_arguments(0)]
        graphopt.export(function, tensors, self.graph(title), dynamic=is_symbolic)
        flags = [] if name == "libtorch" else ["--no-fallback"]
        self.add(self.graph(title), "function", (name, range(3 if is_symbolic else 1)), *flags)

    def behaviour(self, title, name):
        function, make_arguments, _, flags = BEHAVIOURS[name]
        graphopt.export(function, make_arguments(), self.graph(title))
        self.add(self.graph(title), "behaviour", (name,), "--no-fallback", *flags)

    def workload(self, title, name, is_symbolic):
        model, make_arguments = small_workloads.build(name)
        batches = [make_arguments(n) for n in range(2 if is_symbolic else 1)]
        dims = is_symbolic and small_workloads.symbolic_dims(batches[0])
        graphopt.export(model, batches[0], self.graph(title), dynamic=dims)

        def eager_step(arguments, dtype):
            own = copy.deepcopy(model).to(dtype)
            arguments = [x.to(dtype) if x.is_floating_point() else x for x in arguments]
            inputs = [*own.parameters(), *own.buffers(), *arguments]
            return comparison.train_step(lambda *_: own(*arguments), inputs)

        state = [copy_of(x) for x in (*model.parameters(), *model.buffers())]
        trials = [
            (state + batch, eager_step(batch, torch.float32), eager_step(batch, torch.float64))
            for batch in batches
        ]
        self.add(self.graph(title), "workload", (trials,), "--no-fallback")

    def programs(self, title, first):
        """One of them is symbolic. Those that export refuses make way for others."""
        graph, chosen, documents = self.graph(title), [], []
        for seed in range(first, 2**31, 100_003):
            program, is_last = runnable(seed), len(chosen) + 1 == PROGRAMS_PER_LIBRARY
            with contextlib.suppress(Exception):
                tensors = [copy_of(x) for x in program.tensors()]
                graphopt.export(program.function(), tensors, graph, dynamic=is_last)
                chosen.append(program)
                documents.append(json.loads(graph.read_text()))
            if len(chosen) == PROGRAMS_PER_LIBRARY:
                break
        chance = random.Random(first)
        sizes = sorted({size for each in chosen[-1].inputs for size in each.sizes if size > 1})
        others = [{s: max(s + chance.randint(-4, 8), 2) for s in sizes} for _ in range(2)]
        symbolic = graph.rename(self.graph(f"{title} symbolic"))
        self.add(symbolic, "programs", (chosen[-1:], others))
        graph.write_text(json.dumps(merged(documents[:-1])))
        self.add(graph, "programs", (chosen[:-1],))


def all_jobs(programs, seed):
    def both(kind, names, symbolic_names):
        static = {f"{kind} {name}": (kind, name, False) for name in names}
        return static | {f"{kind} {name} symbolic": (kind, name, True) for name in symbolic_names}

    firsts = range(seed, seed + -(-programs // PROGRAMS_PER_LIBRARY))
    jobs = both("workload", workloads.WORKLOADS, workloads.WORKLOADS)
    jobs |= both("function", FUNCTIONS, SYMBOLIC)
    jobs |= {f"behaviour {name}": ("behaviour", name) for name in BEHAVIOURS}
    return jobs | {f"programs {first}": ("programs", first) for first in firsts}


def parse_options():
    parser = argparse.ArgumentParser(prog="./dev cuda", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="it gets the trial, for a machine with a GPU")
    add("--emulated", action="store_true", help="it gets the emulation's libraries instead")
    add("pattern", nargs="?", default="", help="a regular expression for their names")
    add("--programs", type=int, default=100, metavar="N", help="how many random programs")
    add("--seed", type=int, default=0, help="chooses them")
    return parser.parse_args()


def emulate(options):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # PyTorch logs what it cannot trace.
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    os.environ["GRAPHOPT_NVCC"] = str(machines.EMULATED_NVCC)
    options.folder.mkdir(parents=True, exist_ok=True)
    preparer = Preparer(options.folder, "portable")
    jobs = all_jobs(options.programs, options.seed)
    jobs = {title: job for title, job in jobs.items() if re.search(options.pattern, title)}

    def build(titles):
        # After a fork, PyTorch remakes its thread pool on first use, which is not thread-safe.
        torch.set_num_threads(1)
        preparer.build(titles[0], *jobs[titles[0]])
        return {titles[0]: "built"}

    # Each forked process would otherwise import PyTorch's tracer again. This has no backward, which
    # in a CUDA build of PyTorch would start threads that forbid a fork.
    graphopt.export(torch.sin, [torch.ones(2)], preparer.graph("warm-up"))
    preparer.graph("warm-up").unlink()
    outcomes = functools.reduce(dict.__or__, isolated(build, [[title] for title in jobs], str), {})
    if failed := [title for title, outcome in outcomes.items() if outcome != "built"]:
        print(f"error: could not build {', '.join(failed)}", file=sys.stderr)
    print(f"built {len(jobs) - len(failed)} of {len(jobs)} in {options.folder}", flush=True)
    check = [sys.executable, Path(__file__).with_name("check.py"), options.folder]
    return subprocess.run(check, env=machines.emulation_environment()).returncode or bool(failed)


def main():
    options = parse_options()
    if options.emulated:
        return emulate(options)
    kit.gather(options.folder)
    print(f"copy {options.folder} to the GPU's machine, and there run: python trial.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
