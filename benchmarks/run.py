"""Times a training step in eager, Inductor and graphopt, and prints Markdown tables."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

import measure
import roofline
from workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument(
        "--seconds", type=float, default=4, help="of timing, per workload and system"
    )
    parser.add_argument("--no-inductor", action="store_true", help="compare with eager alone")
    parser.add_argument("--no-memory", action="store_true", help="skip memory and compile times")
    parser.add_argument("--warm", action="store_true", help="use the usual caches, not empty ones")
    parser.add_argument("--profile", action="store_true", help="show where graphopt's time goes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload '{unknown[0]}'")
    return arguments


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title: str, columns: Sequence[str], first: str = "workload") -> None:
    print(f"\n{title}\n")
    print_row([first, *columns])
    print_row(["---", *["---:"] * len(columns)])


def report_compile_time_and_memory(names: list[str], systems: list[str], warm: bool) -> None:
    columns = [f"{system} s" for system in systems[1:]] + [f"{system} MiB" for system in systems]
    caches = "warm" if warm else "empty"
    print_header(f"First step with {caches} caches, and peak memory of a step:", columns)
    fresh = multiprocessing.get_context("spawn")
    for name in names:
        results = []
        for system in systems:
            with ProcessPoolExecutor(1, fresh) as process:
                results.append(process.submit(measure.first_step_and_memory, name, system).result())
        seconds = [f"{first:.1f}" for first, _ in results[1:]]
        print_row([name, *seconds, *(f"{peak / 2**20:.1f}" for _, peak in results)])


def report_step_times(names: list[str], systems: list[str], seconds: float) -> None:
    title = f"Median step on {torch.get_num_threads()} threads, and speed-up over the faster peer:"
    print_header(title, [*(f"{system} ms" for system in systems), "speed-up"])
    ratios = []
    for name in names:
        times = measure.step_times(name, systems, seconds)
        ratios.append(min(times[peer] for peer in systems[:-1]) / times["graphopt"])
        print_row([name, *(f"{times[s] * 1e3:#.4g}" for s in systems), f"{ratios[-1]:.2f}x"])
    print_row(["geometric mean", *[""] * len(systems), f"{statistics.geometric_mean(ratios):.2f}x"])


def report_profiles(names: list[str], seconds: float) -> None:
    peaks = roofline.measure_peaks()
    print(f"Peaks: {peaks.flops / 1e9:.0f} GFLOP/s, {peaks.bandwidth / 1e9:.0f} GB/s from memory")
    for name in names:
        step, rows = roofline.profile(measure.make_step(measure.build(name), "graphopt"), seconds)
        share = sum(row.flops for row in rows) / step / peaks.flops
        columns = ["calls", "ms", "GFLOP/s", "of peak", "GB/s", "of peak", "longest call"]
        print_header(f"{name}: {step * 1e3:.4g} ms, {share:.0%} of peak", columns, first="step")
        for row in rows[:12]:
            flops, traffic = row.flops / row.seconds, row.bytes / row.seconds
            rates = [f"{flops / 1e9:.0f}", f"{flops / peaks.flops:.0%}"] if flops else ["", ""]
            rates += [f"{traffic / 1e9:.0f}", f"{traffic / peaks.bandwidth:.0%}"]
            print_row([row.name, str(row.calls), f"{row.seconds * 1e3:.3g}", *rates, row.origin])


def main() -> None:
    arguments = parse_arguments()
    names = arguments.workloads or list(WORKLOADS)
    if arguments.profile:
        report_profiles(names, arguments.seconds)
        return
    systems = ["eager", *([] if arguments.no_inductor else ["inductor"]), "graphopt"]
    with tempfile.TemporaryDirectory(prefix="graphopt-bench-") as caches:
        if not arguments.warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{caches}/inductor"
            os.environ["GRAPHOPT_CACHE_DIR"] = f"{caches}/graphopt"
        # This fills the caches, so that nothing is compiled twice.
        if not arguments.no_memory:
            report_compile_time_and_memory(names, systems, arguments.warm)
        report_step_times(names, systems, arguments.seconds)


if __name__ == "__main__":
    main()
