"""Runs the libraries that prepare.py has built, and compares them with eager on the CPU."""

import pickle
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch

import comparison
import graphopt
import machines
from conformance.observation import copy_of
from functions import FUNCTIONS
from limits import BEHAVIOURS

# What a library says of sizes that the program was not captured for.
GUARD = re.compile(r"must hold|must be at (least|most)|expected (sizes|strides)")


def tolerance_for(description):
    return 5e-2 if "float16" in description else 2e-4


def check_function(run, machine, name, variants):
    function, make_arguments = FUNCTIONS[name]
    for variant in variants:
        tensors = [x.clone() if x._is_view() else x for x in make_arguments(variant)]
        reference = comparison.reference_for(function, tensors, tolerance_for(name) / 5)
        (fault,) = comparison.faults(run, machine, [reference], checks_layout=name == "updates")
        assert fault is None, f"for {variant}: {fault}"


def check_behaviour(run, machine, name):
    _, make_arguments, check, _ = BEHAVIOURS[name]
    check(run, machine, *(copy_of(x, device=machine.device) for x in make_arguments()))


def check_workload(run, machine, trials):
    for inputs, eager, exact in trials:
        found = comparison.train_step(run, [copy_of(x, device=machine.device) for x in inputs])
        run.synchronize()
        comparison.assert_trains_alike(found, eager, exact)


def check_programs(run, machine, programs, other_sizes=()):
    for resized in [{}, *other_sizes]:
        try:
            references = [
                comparison.reference_for(p.function(), p.tensors(resized), tolerance_for(str(p)))
                for p in programs
            ]
        except (RuntimeError, IndexError):
            assert resized
            continue
        try:
            found = list(comparison.faults(run, machine, references))
        except RuntimeError as error:
            if resized and GUARD.search(str(error)):
                continue
            raise
        wrong = [
            f"program {program.seed} {resized}: {fault}\n{program.inputs}\n{program.source()}"
            for program, fault in zip(programs, found, strict=True)
            if fault
        ]
        assert not wrong, "\n".join(wrong)


def check_case(file, machine):
    kind, arguments = pickle.loads(file.read_bytes())
    torch.manual_seed(0)
    globals()[f"check_{kind}"](graphopt.load(file.with_suffix(".so")), machine, *arguments)


def main():
    """Checks a folder on the emulation."""
    warnings.simplefilter("ignore")
    machine, files = machines.Emulation(), sorted(Path(sys.argv[1]).glob("*.case"))
    failures = 0
    for file in files:
        try:
            check_case(file, machine)
        except Exception:
            failures += 1
            print(f"FAILED {file.stem}\n{traceback.format_exc(limit=-2)}", flush=True)
        else:
            print(f"passed {file.stem}", flush=True)
    print(f"{len(files) - failures} of {len(files)} passed on {machine}")
    return int(failures > 0 or not files)


if __name__ == "__main__":
    sys.exit(main())
