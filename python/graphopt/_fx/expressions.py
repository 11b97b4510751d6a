"""Evaluates the size expressions of the graph format."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from graphopt._errors import Error
from graphopt._torch import sym_sqrt

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "float": torch.sym_float,
    "sqrt": sym_sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def symbols_in(text: int | str) -> set[str]:
    nodes = ast.walk(_parse(str(text)))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names - _FUNCTIONS.keys() - _CONSTANTS.keys()


class Evaluator:
    """`apply(function, *operands)` does each step, once for each distinct subexpression."""

    def __init__(
        self, symbol: Callable[[str], Any], apply: Callable[..., Any] = operator.call
    ) -> None:
        self._symbol = symbol
        self._apply = apply
        self._known: dict[str, Any] = {}

    def __call__(self, expression: float | str) -> Any:
        if not isinstance(expression, str):
            return expression
        if expression not in self._known:
            self._known[expression] = self._evaluate(_parse(expression))
        return self._known[expression]

    def _evaluate(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return _CONSTANTS[name] if name in _CONSTANTS else self._symbol(name)
            case ast.UnaryOp(unary, operand):
                return self._fold(_OPERATORS[type(unary)], [operand])
            case ast.BinOp(left, binary, right):
                return self._fold(_OPERATORS[type(binary)], [left, right])
            case ast.Compare(left, [relation], [right]):
                return self._fold(_OPERATORS[type(relation)], [left, right])
            case ast.BoolOp(connective, parts):
                return self._fold(_OPERATORS[type(connective)], parts)
            case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS:
                return self._fold(_FUNCTIONS[name], operands)
        raise Error(f"'{ast.unparse(tree)}' is not a size expression")

    def _fold(self, function: Callable[..., Any], trees: list[ast.expr]) -> Any:
        first, *rest = (self(ast.unparse(tree)) for tree in trees)
        if not rest:
            return self._apply(function, first)
        return functools.reduce(functools.partial(self._apply, function), rest, first)
