"""A compiler for PyTorch training graphs. See docs/python.md."""

from graphopt._errors import Error, UnsupportedError
from graphopt._export import export

__all__ = ["Error", "UnsupportedError", "export"]
