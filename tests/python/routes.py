"""The ways from a function to a compiled one that autograd differentiates."""

import pytest
import torch

import graphopt


def with_wrappers(function):
    """An output that is an input keeps AOTAutograd's wrappers in the call."""
    compiled = torch.compile(
        lambda *args: (function(*args), args[0][...]),
        backend="graphopt",
        options={"fallback": False},
    )
    return lambda *args: compiled(*args)[0]


@pytest.fixture(params=["load", "backend", "backend with wrappers"], name="build")
def build_by_each_route(request, compiled):
    def build_function(function, *args):
        if request.param == "load":
            return graphopt.load(compiled(function, args))
        if request.param == "backend":
            return torch.compile(function, backend="graphopt", options={"fallback": False})
        return with_wrappers(function)

    return build_function
