"""Runs the graphopt CLI on a graph, through a content-addressed cache."""

import functools
import hashlib
import io
import json
import os
import platform
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from graphopt._cli import executable, library_folder, run_cli
from graphopt._files import temporary_folder, write_atomically
from graphopt._rules.rule import Rule


@dataclass(frozen=True)
class Compiled:
    image: bytes
    report: dict[str, Any]


def compile_text(
    graph: str, rules: Sequence[Path | Rule], files: Sequence[tuple[str, Path]], flags: list[str]
) -> Compiled:
    """`files` are options that name a file, whose contents count rather than its name."""
    parts = [graph.encode(), repr([*flags, *(flag for flag, _ in files)]).encode(), _identity()]
    parts += [r.text.encode() if isinstance(r, Rule) else r.read_bytes() for r in rules]
    parts += [file.read_bytes() for _, file in files]
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
    folder = _cache_folder()
    if folder and (cached := _read_entry(folder / f"{key}.zip")):
        return cached
    compiled = _run(graph, rules, [*flags, *(f"{flag}={file}" for flag, file in files)])
    if folder:
        _write_entry(folder / f"{key}.zip", compiled)
    return compiled


def _identity() -> bytes:
    """All that decides a library's bytes, other than the graph and the options."""
    files = [executable(), *sorted(library_folder().glob("libgraphopt*"))]
    tools = os.environ.get("GRAPHOPT_CXX", ""), os.environ.get("GRAPHOPT_NVCC", "nvcc")
    files += [Path(found).resolve() for found in map(shutil.which, tools) if found]
    # Libraries find their dependencies by path, so where these files are matters too.
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return repr((stamps, torch.__version__, _processor())).encode()


@functools.cache
def _processor() -> list[str]:
    keys = ("model name", "flags", "Features", "CPU part")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return [platform.machine(), *sorted({line for line in lines if line.startswith(keys)})]


def _run(graph: str, rules: Sequence[Path | Rule], flags: list[str]) -> Compiled:
    with temporary_folder() as folder:
        source, library, report = (Path(folder, n) for n in ("in.json", "out.so", "report.json"))
        source.write_text(graph, encoding="utf-8")
        command = [source, "-o", library, "--report", report, "--quiet", *flags]
        for index, rule in enumerate(rules):
            file = rule if isinstance(rule, Path) else Path(folder, f"{index}_{rule.name}.rules")
            if isinstance(rule, Rule):
                rule.save(file)
            command.append(f"--rules={file}")
        run_cli(command)
        return Compiled(library.read_bytes(), json.loads(report.read_bytes()))


def _cache_folder() -> Path | None:
    """The cache holds code that will run, so it is used only if no one else can write to it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("GRAPHOPT_CACHE_DIR") or Path(home, "graphopt"))
    folder = root / f"user-{os.geteuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"others can write to {folder}")
    except OSError as error:
        warnings.warn(f"graphopt compiles without its cache: {error}", stacklevel=1)
        return None
    return folder


# An entry is one zip file, so it appears whole or not at all, and its checksums reveal damage.


def _read_entry(path: Path) -> Compiled | None:
    try:
        os.utime(path)  # The CLI removes the entries that were used longest ago.
        with zipfile.ZipFile(path) as entry:
            return Compiled(entry.read("out.so"), json.loads(entry.read("report.json")))
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None


def _write_entry(path: Path, compiled: Compiled) -> None:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as entry:
        entry.writestr("out.so", compiled.image)
        entry.writestr("report.json", json.dumps(compiled.report))
    try:
        write_atomically(path, archive.getvalue())
    except OSError as error:
        warnings.warn(f"graphopt could not cache a library: {error}", stacklevel=1)
