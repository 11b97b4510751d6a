"""Measures graphopt beside eager, Inductor and other runtimes, and prints Markdown tables."""

import argparse
import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

import decoding
import inference
import kernels
import many_cores
import results
import roofline
import serving
import tables
import training
from measure import Figures, Settings
from suites import SUITES, Suite


def spellings(case: str) -> set[str]:
    """softmax/2MiB answers to that, to softmax and to 2MiB."""
    return {case, *case.split("/")}


def parse_arguments() -> argparse.Namespace:
    cases = {name for suite in SUITES.values() for case in suite.cases for name in spellings(case)}
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"suites: {', '.join(SUITES)}. "
        f"cases: {', '.join(sorted(name for name in cases if '/' not in name))}.",
    )
    parser.add_argument("names", nargs="*", help="suites, and cases within them (default: all)")
    parser.add_argument(
        "--seconds",
        type=float,
        default=2,
        help="of timing, per case and system; 0 only compiles and checks",
    )
    parser.add_argument("--no-inductor", action="store_true", help="do not run Inductor")
    parser.add_argument("--no-eager", action="store_true", help="do not time eager")
    parser.add_argument("--no-memory", action="store_true", help="skip memory and compile times")
    parser.add_argument("--warm", action="store_true", help="skip the suites that empty the caches")
    parser.add_argument("--profile", action="store_true", help="show where graphopt's time goes")
    parser.add_argument(
        "--docs",
        action="store_true",
        help="measure nothing; write the latest figures into docs/performance.md and its chart",
    )
    parser.add_argument(
        "--docs-summary",
        action="store_true",
        help="the same, but only as this machine's rows in the table of other CPUs",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in cases | SUITES.keys()]:
        parser.error(f"there is no suite or case '{unknown[0]}'")
    return arguments


def select(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The cases to run, by suite."""
    default = ["training", "kernels"] if arguments.profile else list(SUITES)
    if arguments.warm or arguments.no_memory:
        skipped = {"compile", "depth", *(["memory"] if arguments.no_memory else [])}
        default = [name for name in default if name not in skipped]
    wanted = set(arguments.names) - SUITES.keys()
    chosen = {
        name: [case for case in SUITES[name].cases if not wanted or wanted & spellings(case)]
        for name in [name for name in arguments.names if name in SUITES] or default
    }
    return {name: cases for name, cases in chosen.items() if cases}


@contextlib.contextmanager
def measurer(suite: Suite) -> Iterator[Callable[[str, Settings], Figures]]:
    """Runs in a new process if the suite needs an environment of its own."""
    if not suite.environment:
        yield suite.measure
        return
    fresh = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, suite.environment), ProcessPoolExecutor(1, fresh) as process:
        yield lambda case, settings: process.submit(suite.measure, case, settings).result()


def run_suite(name: str, cases: Sequence[str], settings: Settings) -> None:
    suite = SUITES[name]
    print(f"\n{suite.title}, on {results.machine()}:\n")
    print(tables.suite_header(suite), flush=True)
    found = {}
    with measurer(suite) as measure:
        for case in cases:
            found[case] = measure(case, settings)
            print(tables.case_row(suite, case, found[case]), flush=True)
            if settings.seconds > 0:
                results.save(name, case, found[case])
    print(*tables.mean_rows(suite, found), flush=True)


def profile_suite(name: str, cases: Sequence[str], seconds: float, peaks: roofline.Peaks) -> None:
    makers = {
        "training": lambda case: training.make_step(training.build(case), "graphopt"),
        "bf16": lambda case: training.make_step(training.build(case), "graphopt", bf16=True),
        "symbolic": lambda case: training.make_step(training.build(case), "graphopt", dynamic=True),
        "inference": lambda case: inference.make_step(*inference.build(case), "graphopt"),
        "kernels": lambda case: kernels.make_step(case, "graphopt"),
    }
    makers["full-size"], makers["full-size-bf16"] = makers["training"], makers["bf16"]
    makers["serving"], makers["decoding"] = serving.own_step, decoding.own_step
    makers["int8"] = lambda case: serving.own_step(case, is_int8=True)
    if name == "many-cores":
        return profile_division(cases)
    if name not in makers:
        raise SystemExit(f"error: --profile takes the suites {', '.join(makers)}, many-cores")
    for case in cases:
        torch.compiler.reset()
        with torch.set_grad_enabled(name not in ("inference", "serving", "int8", "decoding")):
            step, rows = roofline.profile(makers[name](case), seconds)
        share = sum(row.flops for row in rows) / step / peaks.flops
        print(f"\n{case}: {step * 1e3:.4g} ms, {share:.0%} of peak\n")
        columns = ["step", "calls", "ms", "GFLOP/s", "of peak", "GB/s", "of peak", "longest call"]
        print(tables.header(columns))
        for row in rows[:12]:
            flops, traffic = row.flops / row.seconds, row.bytes / row.seconds
            rates = [f"{flops / 1e9:.0f}", f"{flops / peaks.flops:.0%}"] if flops else ["", ""]
            rates += [f"{traffic / 1e9:.0f}", f"{traffic / peaks.bandwidth:.0%}"]
            cells = [row.name, str(row.calls), f"{row.seconds * 1e3:.3g}", *rates, row.origin]
            print(tables.row(cells), flush=True)
    return None


def profile_division(cases: Sequence[str]) -> None:
    columns = ["step", "ms lost", "workers", "parallelism", "imbalance", "repeated", "longest call"]
    for case in cases:
        print(f"\n{case}, modelled for {many_cores.THREADS} threads\n\n{tables.header(columns)}")
        for part in sorted(many_cores.divide(case), key=lambda part: -part.lost)[:12]:
            row = part.divided
            shares = [f"{share:.0%}" for share in (part.imbalance, part.repeated)]
            sizes = [f"{part.lost * 1e3:.3g}", str(row.workers), f"{row.seconds / row.span:.1f}"]
            print(tables.row([row.name, *sizes, *shares, row.origin]), flush=True)


def main() -> None:
    arguments = parse_arguments()
    if arguments.docs or arguments.docs_summary:
        (results.write_summary if arguments.docs_summary else results.write_page)()
        return
    if not (selected := select(arguments)):
        raise SystemExit("error: those suites have none of those cases")
    if arguments.profile:
        peaks = roofline.measure_peaks()
        print(f"Peaks: {peaks.flops / 1e9:.0f} GFLOP/s, {peaks.bandwidth / 1e9:.0f} GB/s of memory")
        for name, cases in selected.items():
            profile_suite(name, cases, arguments.seconds, peaks)
        return
    skips = {"Inductor": arguments.no_inductor, "eager": arguments.no_eager}
    settings = Settings(arguments.seconds, [system for system, skip in skips.items() if skip])
    for name, cases in selected.items():
        run_suite(name, cases, settings)


if __name__ == "__main__":
    main()
