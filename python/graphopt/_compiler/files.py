"""graphopt.compile: the command line, for a file whose rules need what Python has registered."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from graphopt._compiler.compilation import File, Job, Report, Rewriting, compile_job
from graphopt._compiler.passes import Pass
from graphopt._declarations import check_declarations
from graphopt._rules.rule import Rule


def compile(
    path: File | Mapping[str, File],
    output: File,
    *,
    rules: Sequence[File | Rule] = (),
    plugins: Sequence[File] = (),
    passes: Sequence[Pass] = (),
    disable: Sequence[str] = (),
    expect: Mapping[str, int] | None = None,
    explain: Sequence[str] = (),
    verify: bool = False,
    memory_budget: float = 1.0,
    train: bool = False,
    shapes: Sequence[str] = (),
    flags: Sequence[str] = (),
) -> Report:
    """Compiles a graph, a .pt2 file or TorchScript as the CLI does, and returns the JSON report.

    Unlike the CLI, it runs the passes, the custom ops and the derivatives of this process.
    Several files, by name, become the entry points of one library.
    `shapes` are as for --shape, and `flags` are any others, such as `["--arch=portable"]`.
    If a check fails, `output` is left as it was.
    """
    if isinstance(shapes, str) or isinstance(flags, str):
        raise TypeError("shapes and flags take lists; put brackets around the one that is given")
    rewriting = Rewriting(
        rules, plugins, passes, disable, expect or {}, explain, verify, memory_budget
    )
    if isinstance(path, Mapping) and not (path and all(map(str.isidentifier, path))):
        raise ValueError(f"the entry points need names that are identifiers, not {[*path]}")
    named = path.items() if isinstance(path, Mapping) else [("", path)]
    job = Job(
        {name: Path(file).absolute() for name, file in named}, rewriting, shapes=shapes, train=train
    )
    report = compile_job(job, Path(output).absolute(), flags)
    check_declarations(report["custom_schemas"])
    return report
