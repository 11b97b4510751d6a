"""Holds random programs against eager, and shrinks those that differ."""

import contextlib
import dataclasses
import math
import random
import re
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

import graphopt
from conformance import programs, with_graphopt
from conformance.database import Case, Sample
from conformance.observation import copy_of, observe
from conformance.outcomes import FAULTS, Outcome, Status, failure
from conformance.programs import Program
from conformance.reference import Reference
from graphopt._cli import run_cli

_LARGE_ELEMENTS = 300_000
_MOST_TRACING_SECONDS = 15
# Attention's scores and a convolution by itself take time in the square of a size.
_QUADRATIC = re.compile("attention|conv2d")
_LARGEST_QUADRATIC_SIZE = 128
# What a library says of sizes that the program was not captured for.
_GUARD = re.compile(r"must hold|must be at (least|most)|expected (sizes|strides)")


def run(cases: Sequence[Case]) -> dict[Case, Outcome]:
    """A case's entry is a seed."""
    found = {case: runnable(int(case.entry)) for case in cases}
    outcomes = dict(zip(found, _outcomes(list(found.values())), strict=True))
    for case, outcome in outcomes.items():
        if outcome.status in FAULTS:
            small = _shrunk(found[case], outcome.status)
            detail = "\n".join([outcome.detail, *map(str, small.inputs), small.source()])
            outcomes[case] = dataclasses.replace(outcome, detail=detail)
    return outcomes


def _reference(program: Program, tensors: Sequence[Tensor]) -> Reference:
    sample = Sample(Case(str(program.seed), "mixed"), 0, program.function(), tensors)
    # An error in one value is passed on, and may be large beside a later one.
    is_half = "float16" in str(program)
    return Reference(sample, tolerance=5e-2 if is_half else 2e-4, checks_aliasing=True)


def runnable(seed: int) -> Program:
    """Eager refuses some, such as those that overwrite what backward needs."""
    program = programs.generate(seed)
    while True:
        with contextlib.suppress(RuntimeError, IndexError, SyntaxError):
            _reference(program, program.tensors())
            return program
        program = (
            program.without(-1)
            if program.lines[1:]
            else dataclasses.replace(programs.generate(program.seed + 2**32), seed=seed)
        )


def _outcomes(chosen: Sequence[Program]) -> Iterator[Outcome]:
    static = {
        n: _reference(p, p.tensors())
        for n, p in enumerate(chosen)
        if not programs.is_symbolic(p.seed)
    }
    together = dict(with_graphopt.run(list(static.values())))
    for n, program in enumerate(chosen):
        outcome = together[static[n]] if n in static else _with_symbolic_sizes(program)
        needs_backend = "use torch.compile" in outcome.detail
        yield _through_backend(program) if needs_backend else outcome


def _through_backend(program: Program) -> Outcome:
    """Export cannot differentiate a write to an input."""
    reference = _reference(program, program.tensors())
    torch.compiler.reset()
    compiled = torch.compile(program.function(), backend="graphopt")
    try:
        found = observe(compiled, reference.sample.tensors)
    except Exception as error:
        return failure(Status.CRASHED, error)
    fault = reference.type_fault(found) or reference.value_fault(found)
    return Outcome(Status.WRONG, fault) if fault else Outcome(Status.GENERATED, compared=1)


def _other_sizes(program: Program) -> Iterator[dict[int, int]]:
    """Sizes near the example's, and then large ones, which may be lopsided."""
    chance = random.Random(program.seed)
    sizes = sorted({size for each in program.inputs for size in each.sizes if size > 1})
    if not sizes:
        return
    yield {size: max(size + chance.randint(-4, 8), 2) for size in sizes}
    growing = chance.sample(sizes, chance.randint(1, len(sizes)))
    try:
        # Tripling keeps a size's parity, on which a program's guards may depend.
        before, after = (program.largest_value({s: s * k for s in growing}) for k in (1, 3))
    except (RuntimeError, IndexError, ValueError):
        return
    degree = max(math.log(max(after, 1) / max(before, 1), 3), 1)
    factor = (_LARGE_ELEMENTS / max(before, 1)) ** (1 / math.ceil(degree))
    if _QUADRATIC.search(program.source()):
        factor = min(factor, _LARGEST_QUADRATIC_SIZE / max(growing))
    yield {size: size + max(int(size * (factor - 1)) // 2 * 2, 2) for size in growing}


@contextlib.contextmanager
def _limited_tracing() -> Iterator[None]:
    """PyTorch's tracer takes exponential time over some chains of symbolic sizes."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"tracing takes over {_MOST_TRACING_SECONDS} seconds")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_TRACING_SECONDS, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _with_symbolic_sizes(program: Program) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="conformance-") as folder:
        graph, library = Path(folder, "in.json"), Path(folder, "out.so")
        try:
            with _limited_tracing():
                tensors = [copy_of(x) for x in program.tensors()]
                graphopt.export(program.function(), tensors, graph, dynamic=True)
        except Exception as error:
            return failure(Status.NOT_CAPTURABLE, error)
        try:
            run_cli([graph, "-o", library, "--quiet"])
        except graphopt.Error as error:
            return failure(
                Status.REFUSED if isinstance(error, graphopt.UnsupportedError) else Status.CRASHED,
                error,
            )
        loaded = graphopt.load(library)
    compared = 0
    for resized in [{}, *_other_sizes(program)]:
        try:
            reference = _reference(program, program.tensors(resized))
        except (RuntimeError, IndexError):
            continue
        try:
            found = observe(loaded, reference.sample.tensors)
        except (RuntimeError, IndexError) as error:
            if resized and _GUARD.search(str(error)):
                continue
            return failure(Status.CRASHED, error)
        if fault := reference.type_fault(found) or reference.value_fault(found):
            return Outcome(Status.WRONG, f"with the sizes {resized}: {fault}")
        compared += 1
    return Outcome(Status.GENERATED, compared=compared)


def _shrunk(program: Program, status: Status) -> Program:
    def shrunk_to(smaller: Program) -> Program:
        with contextlib.suppress(RuntimeError, IndexError, SyntaxError, ValueError):
            if next(_outcomes([smaller])).status == status:
                return smaller
        return program

    for line in reversed(range(len(program.lines))):
        program = shrunk_to(program.without(line))
    for line in range(len(program.lines)):
        for link in range(program.lines[line].count("; "), 0, -1):
            program = shrunk_to(program.without_link(line, link))
    return program
