"""The package's exceptions."""


class Error(RuntimeError):
    """graphopt could not capture, compile or load what it was given."""

    __module__ = "graphopt"


class UnsupportedError(Error):
    """The program is valid, but graphopt cannot express or compile it."""

    __module__ = "graphopt"


class MistracedError(UnsupportedError):
    """AOTAutograd's graph does not do what the program does, so nothing may run it."""
