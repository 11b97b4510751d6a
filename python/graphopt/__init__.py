"""A compiler for PyTorch training graphs. See docs/python.md."""

from graphopt import _version  # noqa: F401
from graphopt._capture.export import export
from graphopt._cli import cmake_prefix_path
from graphopt._compiler.files import compile
from graphopt._errors import Error, UnsupportedError
from graphopt._fx.graphs import Graphs, to_fx
from graphopt._rules.rule import Rule, rule
from graphopt._runtime.load import load
from graphopt._runtime.training_state import restore, save

__all__ = [
    "Error",
    "Graphs",
    "Rule",
    "UnsupportedError",
    "cmake_prefix_path",
    "compile",
    "export",
    "load",
    "restore",
    "rule",
    "save",
    "to_fx",
]
