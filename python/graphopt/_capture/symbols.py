"""Writes PyTorch's symbolic sizes as the expressions of the graph format."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from graphopt._errors import UnsupportedError
from graphopt._torch import bound_sympy

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_INT64_MAX = 2**63 - 1

# Both are keyed by the name of the sympy class.
_INFIX = {
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "PowByNatural": "**",
    "FloatPow": "**",
    "FloatTrueDiv": "/",
}
_CALLS = {
    "ToFloat": "float",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}
RESERVED_WORDS = {*_CALLS.values(), "min", "max", "inf", "nan", "and", "or", "not", "True", "False"}


class Symbols:
    """The symbols that a graph's inputs define, renamed in the order in which they appear."""

    def __init__(
        self,
        env: ShapeEnv | None,
        sizes: Iterable[Any],
        names: Mapping[str, torch.SymInt],
        unbacked: Mapping[sympy.Symbol, int] | None = None,
    ) -> None:
        """`unbacked` has the inputs' sizes of which `env` has no example, each with one."""
        self._unbacked = unbacked or {}
        self._env = env
        self._late: list[sympy.Symbol] = []  # those that come from data
        self._renamed: dict[sympy.Symbol, sympy.Symbol] = {}
        self._unbounded: set[sympy.Symbol] = set()
        chosen: dict[sympy.Expr, str] = {}
        for name, size in names.items():
            chosen.setdefault(size.node.expr, name)
        fresh = (f"s{n}" for n in itertools.count() if f"s{n}" not in names)
        self._names: dict[sympy.Symbol, str] = {}
        for size in sizes:
            if isinstance(size, torch.SymInt):
                for symbol in sorted(size.node.expr.free_symbols - self._names.keys(), key=str):
                    self._names[symbol] = chosen.get(symbol) or next(fresh)

    def learn(self, value: object) -> str | None:
        """Names the symbol that a node's result is the first to have, if there is one."""
        first = value[0] if isinstance(value, (tuple, list)) and value else value
        sizes = [*first.shape] if isinstance(first, torch.Tensor) else [first]
        expressions = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
        known = self._names.keys() | self._renamed.keys()
        fresh = [x for x in expressions if x.is_Symbol and x not in known]
        if not fresh:
            return None
        taken = set(self._names.values())
        name = next(f"u{n}" for n in itertools.count() if f"u{n}" not in taken)
        self._names[fresh[0]] = name
        self._late.append(fresh[0])
        return name

    def equate(self, tangent: torch.Tensor, output: torch.Tensor) -> None:
        """A tangent's sizes from the data are the symbols of an earlier trace of its output."""
        for ours, theirs in zip(tangent.shape, output.shape, strict=True):
            if isinstance(ours, torch.SymInt) and isinstance(theirs, torch.SymInt):
                stale, late = (
                    sorted(free_unbacked_symbols(size), key=lambda s: int(s.name[1:]))
                    for size in (ours, theirs)
                )
                self._renamed |= zip(stale, late, strict=False)

    def lift_bound(self, size: torch.SymInt, bound: int | torch.SymInt) -> None:
        """Leaves out the upper bound of a size from the data, if it is `bound`."""
        assert self._env is not None
        if isinstance(bound, int) and self._env.var_to_range[size.node.expr].upper == bound:
            self._unbounded.add(size.node.expr)

    def by_name(self) -> dict[str, sympy.Symbol]:
        return {name: symbol for symbol, name in self._names.items()}

    def is_late(self, value: torch.SymInt) -> bool:
        return value.node.expr in self._late

    def stride(self, value: int | torch.SymInt) -> int | str:
        """PyTorch counts a size of 0 as 1 in strides, which only an empty tensor would notice."""
        if isinstance(value, torch.SymInt) and (self._late or self._unbacked):
            expr = value.node.expr.replace(
                lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1,
                lambda x: x.args[1],
            )
            return self._text(expr)
        return self.integer(value)

    def declarations(self) -> list[dict[str, Any]]:
        examples = self._examples()
        return [self._declaration(symbol, examples) for symbol in self._names]

    def guards(self, only_late: bool) -> list[str]:
        """What tracing assumed of the symbols, beyond their ranges."""
        unknown = (*self._unbacked, *self._late)
        remaining = [c for c in self._conditions() if not only_late or c.has(*unknown)]
        return sorted({self._text(c) for c in remaining if not self._follows_from_ranges(c)})

    def _conditions(self) -> list[sympy.Basic]:
        if self._env is None:
            return []
        conditions = [guard.expr for guard in self._env.guards]
        for assertions in self._env.deferred_runtime_asserts.values():
            conditions += [assertion.expr for assertion in assertions]
        replaced = (self._env.replace(condition) for condition in conditions)
        # A graph's environment also knows the symbols of the graphs before it.
        is_unbacked = self._env.is_unbacked_symint
        return [
            c for c in replaced if all(s in self._names for s in c.free_symbols if is_unbacked(s))
        ]

    def _examples(self) -> dict[sympy.Symbol, int]:
        """A late symbol gets a value that all assumptions allow, and if it can, an unusual one."""
        if self._env is None:
            return {}
        known = self._env.backed_var_to_val
        examples = {s: int(known[s]) for s in self._names if s in known and s not in self._late}
        unknown = [s for s in self._names if s in self._unbacked] + self._late
        conditions = self._conditions() if unknown else []
        for position, symbol in enumerate(unknown):
            bounds = self._env.var_to_range[symbol]
            ends = [int(end) for end in (bounds.lower, bounds.upper) if end.is_Integer]
            # The compiler would take an example of 1 for a size that is broadcast.
            given = [size] if (size := self._unbacked.get(symbol, 0)) > 1 else []
            for value in [*given, 7 + position, *range(2, 1025), 1, 0, *examples.values(), *ends]:
                trial = examples | {symbol: value}
                if value in bounds and all(c.subs(trial) is not sympy.false for c in conditions):
                    examples = trial
                    break
        return examples

    def integer(self, value: int | torch.SymInt) -> int | str:
        if not isinstance(value, torch.SymInt):
            return value
        expr = value.node.expr
        return int(expr) if expr.is_Integer else self._text(expr)

    def real(self, value: float | torch.SymFloat) -> float | str:
        if isinstance(value, torch.SymFloat):
            expr = value.node.expr
            if not expr.is_number:
                return self._text(expr)
            value = float(expr)
        return value if math.isfinite(value) else str(value)

    def _declaration(
        self, symbol: sympy.Symbol, examples: Mapping[sympy.Symbol, int]
    ) -> dict[str, Any]:
        assert self._env is not None
        if symbol not in examples:
            raise UnsupportedError("a size is not known while tracing, and no value fits it")
        entry: dict[str, Any] = {"name": self._names[symbol]}
        bounds = self._env.var_to_range[symbol]
        for key, bound in (("min", bounds.lower), ("max", bounds.upper)):
            if bound.is_Integer and abs(int(bound)) < _INT64_MAX - 1:
                entry[key] = int(bound)
        if symbol in self._unbounded:
            del entry["max"]
        entry["example"] = examples[symbol]
        return entry

    def _follows_from_ranges(self, condition: sympy.Basic) -> bool:
        assert self._env is not None
        try:
            return bound_sympy(condition, self._env.var_to_range).lower is sympy.true
        except (KeyError, NotImplementedError):  # a function that has no interval arithmetic
            return False

    def _operand(self, expr: sympy.Basic) -> str:
        text = self._text(expr)
        plain = expr.is_Symbol or (expr.is_Number and expr >= 0) or type(expr).__name__ in _CALLS
        return text if plain else f"({text})"

    def _text(self, expr: sympy.Basic) -> str:
        # Commutative operands are sorted, since sympy's order depends on PyTorch's symbol names.
        kind = type(expr).__name__
        if expr.is_Symbol:
            expr = self._renamed.get(expr, expr)
            if expr not in self._names:
                raise UnsupportedError("a size or number depends on the values in a tensor")
            return self._names[expr]
        if expr.is_Integer:
            return str(expr)
        if expr.is_Number:
            return repr(float(expr))
        if (expr.is_Add or expr.is_Mul) and not expr.has(sympy.Float):
            numerator, denominator = expr.as_numer_denom()
            if denominator != 1 and numerator.is_integer and denominator.is_integer:
                return f"{self._operand(numerator)}//{self._operand(denominator)}"
        if expr.is_Add:
            terms = sorted((term.is_Number, self._summand(term)) for term in expr.args)
            return " + ".join(text for _, text in terms).replace("+ -", "- ")
        if expr.is_Mul:
            factors = sorted((not factor.is_Number, self._operand(factor)) for factor in expr.args)
            return "*".join(text for _, text in factors)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return "*".join([self._operand(expr.base)] * int(expr.exp))
        if kind in _INFIX:
            return _INFIX[kind].join(map(self._operand, expr.args))
        if kind in _CALLS:
            return f"{_CALLS[kind]}({self._text(expr.args[0])})"
        if kind == "IntTrueDiv":
            return "/".join(f"float({self._text(operand)})" for operand in expr.args)
        if kind in ("Min", "Max"):
            text, *others = sorted(map(self._text, expr.args))
            for other in others:
                text = f"{kind.lower()}({text}, {other})"
            return text
        if kind == "Identity":
            return self._operand(expr.args[0])
        if expr.is_Relational and expr.lhs.is_integer and expr.rhs.is_integer:
            return f"{self._text(expr.lhs)} {expr.rel_op} {self._text(expr.rhs)}"
        if kind in ("And", "Or"):
            return f" {kind.lower()} ".join(sorted(map(self._operand, expr.args)))
        if kind == "Not":
            return f"not {self._operand(expr.args[0])}"
        raise UnsupportedError(f"the graph format cannot express the size computation {expr}")

    def _summand(self, term: sympy.Basic) -> str:
        return self._text(term) if term.is_Mul or term.is_Number else self._operand(term)
