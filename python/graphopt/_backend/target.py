"""What capture needs to know of a target."""

import functools
import json
import os
import warnings
from pathlib import Path

from graphopt._capture.keep import checked_keep
from graphopt._cli import run_cli
from graphopt._errors import UnsupportedError


def target_file(target: str | os.PathLike[str] | None) -> Path | None:
    """None for a built-in target."""
    return None if target in (None, "cpu", "cuda") else Path(target or "").absolute()


def ops_to_trace_whole(target: Path | None) -> list[str]:
    """The graph does not mark these as kept: the target may refuse a call, and get its pieces."""
    whole = []
    for name in _native_ops(target, target.read_bytes()) if target else ():
        if name.startswith("aten."):
            try:
                whole += checked_keep([name])
            except UnsupportedError as error:
                warnings.warn(f"{target} lists an op that it will not get: {error}", stacklevel=1)
    return whole


@functools.lru_cache(maxsize=4)
def _native_ops(target: Path, _contents: bytes) -> list[str]:
    return list(json.loads(run_cli([f"--describe-target={target}"]))["native"])
