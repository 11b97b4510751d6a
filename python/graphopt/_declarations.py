"""Holds the ops that a rule file declares against those that this process has registered."""

import operator
from collections.abc import Mapping

import torch

from graphopt._errors import Error
from graphopt._torch import parse_schema, schema_of


def check_declarations(schemas: Mapping[str, str]) -> None:
    """Arguments go by position, so the registered names in another order would swap them."""
    for name, text in schemas.items():
        try:
            registered = schema_of(operator.attrgetter(name)(torch.ops))
            declared = parse_schema(text)
        except (AttributeError, RuntimeError):
            continue  # It is registered later, or its declaration is not in PyTorch's own syntax.
        positions = {argument.name: n for n, argument in enumerate(registered.arguments)}
        for n, argument in enumerate(declared.arguments):
            if positions.get(argument.name, n) != n:
                raise Error(
                    f"{name}: it is declared with '{argument.name}' as argument {n + 1}, "
                    f"but is registered as {registered}"
                )
