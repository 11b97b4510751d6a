"""A compiler for PyTorch training graphs. See docs/python.md."""

from graphopt import _version  # noqa: F401
from graphopt._compiler import cmake_prefix_path
from graphopt._errors import Error, UnsupportedError
from graphopt._export import export
from graphopt._fx import Graphs, to_fx
from graphopt._load import load
from graphopt._rule import Rule, rule

__all__ = [
    "Error",
    "Graphs",
    "Rule",
    "UnsupportedError",
    "cmake_prefix_path",
    "export",
    "load",
    "rule",
    "to_fx",
]
