"""Runs the graphopt command on a graph."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphopt._cli import run_cli
from graphopt._files import temporary_folder
from graphopt._rules.rule import Rule


@dataclass(frozen=True)
class Compiled:
    image: bytes
    report: dict[str, Any]


def compile_text(
    graph: str, rules: Sequence[Path | Rule], files: Sequence[tuple[str, Path]], flags: list[str]
) -> Compiled:
    """`files` are the options that name a file. The cache goes by its contents, not its name."""
    settings = [*flags, *(flag for flag, _ in files)]
    with temporary_folder() as folder:
        source, library, report = (Path(folder, n) for n in ("in.json", "out.so", "report.json"))
        source.write_text(graph, encoding="utf-8")
        command = [source, "-o", library, "--report", report, "--quiet", f"--reuse={settings}"]
        command += [*flags, *(f"{flag}={file}" for flag, file in files)]
        for index, rule in enumerate(rules):
            file = rule if isinstance(rule, Path) else Path(folder, f"{index}_{rule.name}.rules")
            if isinstance(rule, Rule):
                rule.save(file)
            command.append(f"--rules={file}")
        run_cli(command)
        return Compiled(library.read_bytes(), json.loads(report.read_bytes()))
