"""Runs PyTorch's OpInfo database, or random programs, and compares every result with eager's."""

import argparse
import contextlib
import functools
import gc
import logging
import random
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from conformance import outcomes, pins, random_run, with_graphopt, with_inductor
from conformance.database import Case, all_cases, samples_of
from conformance.isolation import isolated
from conformance.outcomes import FAULTS, PASSES, Outcome, Status
from conformance.reference import Reference

_COMPILERS: dict[str, Callable[[Sequence[Reference]], with_graphopt.Results]] = {
    "graphopt": with_graphopt.run,
    "derived": functools.partial(with_graphopt.run, derives=True),
    "inductor": with_inductor.run,
}
_SAMPLES_PER_LIBRARY = 96
_PROGRAMS_PER_LIBRARY = 40


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev conformance", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression for entry/dtype")
    add("--programs", type=int, metavar="N", help="run N random programs instead, from --seed on")
    add("--samples", type=int, default=4, help="the most per entry and dtype, or 0 for all")
    add("--slice", type=int, metavar="N", help="run only N pairs of an entry and a dtype")
    add("--seed", type=int, default=0, help="chooses the slice and the samples")
    add("--compiler", choices=_COMPILERS, default="graphopt", help="derived is graphopt --train")
    add("--results", type=Path, metavar="FILE", help="keep each outcome there, and resume from it")
    add("--failures", action="store_true", help="also rerun what did not pass in --results")
    add("--default-dtype", choices=("float32", "float64", "bfloat16", "float16"), default="float32")
    add(
        "--pins",
        choices=("check", "update"),
        help="hold each outcome against pins.txt, or write it",
    )
    return parser.parse_args()


def _run_entries(options: argparse.Namespace, cases: Sequence[Case]) -> dict[Case, Outcome]:
    references = []
    for case in cases:
        for sample in samples_of(case, options.samples, options.seed):
            with contextlib.suppress(Exception):  # Without eager's answer there is no question.
                references.append(Reference(sample))
    by_sample: dict[Case, dict[int, Outcome]] = {case: {} for case in cases}
    for reference, outcome in _COMPILERS[options.compiler](references):
        by_sample[reference.sample.case][reference.sample.number] = outcome
    return {case: outcomes.combined(each) for case, each in by_sample.items()}


def _chosen_cases(options: argparse.Namespace) -> list[Case]:
    if options.programs is None:
        cases = all_cases()
    else:
        cases = [Case(str(options.seed + n), "mixed") for n in range(options.programs)]
    cases = [case for case in cases if re.search(options.pattern, str(case))]
    if options.slice is not None:
        cases = sorted(random.Random(options.seed).sample(cases, min(options.slice, len(cases))))
    if not cases:
        sys.exit(f"error: no entry matches '{options.pattern}'")
    return cases


def main() -> int:
    options = _parse_options()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # PyTorch logs what it cannot trace.
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    cases = _chosen_cases(options)
    torch.set_default_dtype(getattr(torch, options.default_dtype))
    known = outcomes.read(options.results) if options.results else {}
    pending = [
        case
        for case in cases
        if case not in known or (options.failures and known[case].status not in PASSES)
    ]
    run: Callable[[Sequence[Case]], dict[Case, Outcome]] = random_run.run
    step, warm_up = _PROGRAMS_PER_LIBRARY, Case("1", "mixed")
    if options.programs is None:
        run, warm_up = functools.partial(_run_entries, options), Case("tanh", "fp32")
        step = max(_SAMPLES_PER_LIBRARY // (options.samples or _SAMPLES_PER_LIBRARY), 1)
    if pending:
        # The first compilation imports much, which every forked process then shares.
        run([warm_up])
        gc.freeze()

    def run_on_threads(batch: Sequence[Case]) -> dict[Case, Outcome]:
        torch.set_num_threads(1 if options.programs is None else 2)
        return run(batch)

    batches = (pending[start : start + step] for start in range(0, len(pending), step))
    done = 0
    for fresh in isolated(run_on_threads, batches, lambda reason: Outcome(Status.CRASHED, reason)):
        known |= fresh
        done += len(fresh)
        print(f"{done}/{len(pending)}", file=sys.stderr, flush=True)
        if options.results:
            outcomes.append(options.results, fresh)

    chosen = {case: known[case] for case in cases}
    for case, outcome in chosen.items():
        if outcome.status not in PASSES:
            print(f"{outcome.status}: {case}: {outcome.detail}")
    refused = sum(outcome.status is Status.REFUSED for outcome in chosen.values())
    print(f"refused: {refused / len(chosen):.2%}")
    print(outcomes.table(chosen))
    if any(outcome.status in FAULTS for outcome in chosen.values()):
        return 1
    if options.pins == "update":
        pins.update(chosen)
    if options.pins == "check" and (changes := pins.changes(chosen)):
        print(*changes, "help: if that is intended, run again with --pins update", sep="\n")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
