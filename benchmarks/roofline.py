"""Profiles a training step, and measures the peaks to hold it against."""

import dataclasses
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import measure


@dataclasses.dataclass(frozen=True)
class Peaks:
    flops: float
    bandwidth: float  # of reading and writing together
    read_bandwidth: float


@dataclasses.dataclass(frozen=True)
class Row:
    """All calls of one kernel or routine in a step."""

    name: str
    library: str
    calls: int
    seconds: float
    flops: int
    bytes: int
    origin: str  # of the longest call
    # The rest is known only with simulated threads.
    span: float = 0  # the seconds of the busiest thread
    forks: int = 0
    workers: int = 1  # the most that a call has work for


def measure_peaks() -> Peaks:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peaks"), Path(__file__).with_name("peaks.cpp")
        flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", program], check=True)
        return Peaks(*map(float, subprocess.check_output([program]).split()))


def profile(step: measure.Step, seconds: float) -> tuple[float, list[Row]]:
    """The median step's seconds, and its parts from the slowest down."""
    times = [measure.seconds_for(step) for _ in range(3)]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        times.append(measure.seconds_for(step))
    return statistics.median(times[1:]), trace(step, min(len(times), 20))


def trace(
    step: measure.Step, repeats: int, pick: Callable[[Iterable[float]], float] = statistics.median
) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        with mock.patch.dict(os.environ, GRAPHOPT_TRACE=str(file)):
            for _ in range(repeats):
                step()
        events = json.loads(file.read_text().rstrip(",\n") + "]")

    count = len(events) // repeats
    calls = defaultdict(list)
    for position, event in enumerate(events[:count]):
        same = events[position::count]
        duration = pick(again["dur"] for again in same) / 1e6
        span = pick(again["args"].get("span", 0) for again in same) / 1e6
        calls[event["cat"], event["name"]].append((duration, event["args"] | {"span": span}))
    rows = [
        Row(
            name,
            library,
            calls=len(found),
            seconds=sum(duration for duration, _ in found),
            flops=sum(about["flops"] for _, about in found),
            bytes=sum(about["bytes"] for _, about in found),
            origin=max(found, key=lambda call: call[0])[1]["origin"],
            span=sum(about["span"] for _, about in found),
            forks=sum(about.get("forks", 0) for _, about in found),
            workers=max(about.get("workers", 1) for _, about in found),
        )
        for (library, name), found in calls.items()
    ]
    return sorted(rows, key=lambda row: -row.seconds)
