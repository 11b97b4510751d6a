"""Runs seeded sequences of calls, backward passes, steps, writes and failures, by each route."""

import argparse
import collections
import dataclasses
import logging
import sys
import tempfile
import traceback
import warnings
from collections import abc
from pathlib import Path

import torch
import torch._dynamo

import graphopt
from conformance.isolation import isolated
from conformance.stateful.routes import ROUTES, Route
from conformance.stateful.sequence import Sequence


@dataclasses.dataclass(frozen=True)
class Outcome:
    calls: int = 0
    refused_calls: int = 0
    refusal: str = ""  # of the whole model
    fault: str = ""


def _outcome(route: Route, seed: int) -> Outcome:
    try:
        sequence = Sequence(route, seed)
    except graphopt.UnsupportedError as refusal:
        return Outcome(refusal=str(refusal))
    try:
        sequence.run()
    except Exception:
        return Outcome(fault=f"{' '.join(sequence.log)}\n{traceback.format_exc(-3)}")
    return Outcome(sequence.calls, sequence.refusals)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.stateful", description=__doc__)
    parser.add_argument("count", type=int, help="how many sequences to run")
    parser.add_argument("--seed", type=int, default=0, help="the first sequence's")
    parser.add_argument("--per-model", type=int, default=20, help="how many share a compilation")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    torch._dynamo.config.recompile_limit = 64  # Past it, Dynamo would run the model eagerly.

    def route_of(seed: int) -> type[Route]:
        return ROUTES[seed // options.per_model % len(ROUTES)]

    def run(seeds: abc.Sequence[int]) -> dict[int, Outcome]:
        with tempfile.TemporaryDirectory(prefix="conformance-") as folder:
            route = route_of(seeds[0])(seeds[0] // options.per_model, Path(folder))
            return {seed: _outcome(route, seed) for seed in seeds}

    by_model = collections.defaultdict(list)
    for seed in range(options.seed, options.seed + options.count):
        by_model[seed // options.per_model].append(seed)
    outcomes: dict[int, Outcome] = {}
    for fresh in isolated(run, by_model.values(), lambda reason: Outcome(fault=reason)):
        outcomes |= fresh
        for seed, outcome in fresh.items():
            if problem := outcome.fault or outcome.refusal:
                print(f"{seed} ({route_of(seed).__name__}): {problem}", flush=True)

    print("| route | sequences | wrong or crashed | refused | calls | calls refused |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for route in ROUTES:
        own = [outcome for seed, outcome in outcomes.items() if route_of(seed) is route]
        figures = [(1, bool(o.fault), bool(o.refusal), o.calls, o.refused_calls) for o in own]
        totals = (str(sum(column)) for column in zip(*figures, strict=True))
        print(f"| {route.__name__} | {' | '.join(totals)} |")
    return int(any(outcome.fault for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
