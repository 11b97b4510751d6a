"""One run of the graphopt command, with the rules, passes and checks that Python asks for."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphopt._cli import run_cli
from graphopt._compiler.host import serving
from graphopt._compiler.passes import Pass, named_passes
from graphopt._compiler.verification import verify
from graphopt._files import temporary_folder
from graphopt._rules.rule import Rule
from graphopt._torch import custom_ops, custom_ops_with_derivatives

Report = dict[str, Any]
File = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Rewriting:
    """The options that the backend and graphopt.compile share."""

    rules: Sequence[File | Rule] = ()
    plugins: Sequence[File] = ()
    passes: Sequence[Pass] = ()
    disable: Sequence[str] = ()
    expect: Mapping[str, int] = dataclasses.field(default_factory=dict)
    explain: Sequence[str] = ()
    verify: bool = False
    memory_budget: float = 1.0

    def __post_init__(self) -> None:
        for name in ("rules", "plugins", "passes", "disable", "explain"):
            if not isinstance(getattr(self, name), (list, tuple)):
                raise TypeError(
                    f"{name} takes a list; put brackets around the one that it is given"
                )
        if not isinstance(self.expect, Mapping):
            raise TypeError("expect takes a dict from the name of a rule to its count")
        if not isinstance(self.verify, bool):
            raise TypeError(f"verify takes True or False, not {self.verify!r}")
        named_passes(self.passes)


@dataclasses.dataclass(frozen=True)
class Job:
    sources: Mapping[str, Path]  # by entry point; the only one needs no name
    rewriting: Rewriting
    target: Path | None = None
    shapes: Sequence[str] = ()
    train: bool = False
    reuses: bool = False  # whether the whole result may come from the cache


def compile_job(job: Job, output: Path, flags: Sequence[str]) -> Report:
    """`flags` say what to emit and for which machine, and name no file."""
    options = job.rewriting
    checks = [f"--expect={name}={count}" for name, count in options.expect.items()]
    checks += [f"--explain={name}" for name in options.explain]
    with temporary_folder() as folder:
        rules = [_as_file(rule, Path(folder), index) for index, rule in enumerate(options.rules)]
        # What is emitted for another compiler has no kernels to run.
        skipped = ("--emit", "--opset", "--weights-beside")
        runnable = [flag for flag in flags if not flag.startswith(skipped)]
        errors = [
            _verify(dataclasses.replace(job, sources={"": source}), rules, runnable, checks)
            for source in (job.sources.values() if options.verify else ())
        ]
        report = _run(job, rules, output, [*flags, *checks])
    if options.verify:
        report["verified_error"] = max(errors)
    for name in options.explain:
        lines = [f"graphopt: rule {name} x{report['rules'][name]['hits']}"]
        print(*lines, *report["rules"][name]["misses"], sep="\n  missed ", file=sys.stderr)
    return report


def _verify(job: Job, rules: Sequence[Path], flags: Sequence[str], checks: Sequence[str]) -> float:
    with temporary_folder() as folder:
        whole = Path(folder, "whole.so")
        rewrites = _run(job, rules, whole, [*flags, *checks])["rewrites"]

        def library_after(count: int) -> Path:
            if count == len(rewrites):
                return whole
            partial, plain = Path(folder, f"{count}.so"), dataclasses.replace(job, target=None)
            kept = [flag for flag in flags if flag != "--no-fallback"]
            _run(plain, rules, partial, [*kept, f"--most-rewrites={count}"])
            return partial

        return verify(job.sources[""], job.shapes, job.train, rewrites, library_after)


def _as_file(rule: File | Rule, folder: Path, index: int) -> Path:
    if not isinstance(rule, Rule):
        return Path(rule)
    rule.save(file := folder / f"{index}_{rule.name}.rules")
    return file


def _named_in(files: Sequence[Path], ops: Sequence[str]) -> list[str]:
    """At least those that the files declare. Leaving out the rest keeps the cache's key stable."""
    text = b"".join(file.read_bytes() for file in files if file.is_file()).replace(b"\0", b"")
    words = {*re.findall(r"\w+", text.decode("latin-1"))}
    return [op for op in ops if words.issuperset(re.split(r"::|\.", op))] if words else []


def _run(job: Job, rules: Sequence[Path], output: Path, flags: Sequence[str]) -> Report:
    options, passes = job.rewriting, named_passes(job.rewriting.passes)
    derivatives = custom_ops_with_derivatives() if rules or options.plugins or job.train else []
    registered = _named_in([*rules, *([job.target] if job.target else [])], custom_ops())
    settings = [
        *flags,
        f"--memory-budget={options.memory_budget}",
        *(f"--disable={name}" for name in options.disable),
        *(f"--shape={hint}" for hint in job.shapes),
        *(["--train"] if job.train else []),
        *(f"--host-pass={name}" for name in passes),
        *(f"--host-derivative={op}" for op in derivatives),
        *(f"--host-op={op}" for op in registered),
    ]
    files = [*(("--plugin", x) for x in options.plugins), *(("--rules", x) for x in rules)]
    files += [("--target", job.target)] if job.target else []
    is_needed = bool(passes or derivatives or registered)
    with temporary_folder() as folder, serving(passes, is_needed) as sockets:
        report = Path(folder, "report.json")
        inputs = [f"{name}={path}" if name else path for name, path in job.sources.items()]
        command: list[str | Path] = [
            *inputs,
            "-o",
            output,
            "--report",
            report,
            "--quiet",
            *settings,
        ]
        command += [f"{flag}={file}" for flag, file in files]
        command += [f"--host={number}" for number in sockets]
        # The cache goes by the files' contents, and not by their names.
        command += [f"--reuse={[*settings, *(flag for flag, _ in files)]}"] if job.reuses else []
        run_cli(command, inherited=sockets)
        result: Report = json.loads(report.read_bytes())
        return result
