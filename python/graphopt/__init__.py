"""A compiler for PyTorch training graphs. See docs/python.md."""

from graphopt._errors import Error, UnsupportedError
from graphopt._export import export
from graphopt._fx import Graphs, to_fx
from graphopt._load import load
from graphopt._rule import Rule, rule

__all__ = ["Error", "Graphs", "Rule", "UnsupportedError", "export", "load", "rule", "to_fx"]
