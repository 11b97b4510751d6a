"""A compiler for PyTorch training graphs. See docs/python.md."""

from graphopt._errors import Error, UnsupportedError
from graphopt._export import export
from graphopt._load import load

__all__ = ["Error", "UnsupportedError", "export", "load"]
