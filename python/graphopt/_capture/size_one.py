"""Symbolic sizes that may be 1.

PyTorch takes every symbolic size to be at least 2, and so answers `n > 1` without a guard. Here a
size starts at 1, and such a question becomes a guard unless the traced ops are right for either
answer.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphopt._capture.layouts import Call
from graphopt._capture.size_questions import Purpose, purpose_of_question
from graphopt._torch import range_from, static_value

_SQUEEZES = ("squeeze", "squeeze_", "squeeze_copy")


class SizesFromOne(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self._sizes: list[sympy.Symbol] = []
        self._assumed: list[sympy.Basic] = []  # the branches that only a size of 1 leaves

    def allow_one(self, symbol: sympy.Symbol) -> None:
        self.var_to_range[symbol] = range_from(1, self.var_to_range[symbol])
        self._sizes.append(symbol)

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        question = sym_node.expr
        answer = self._answer_above_one(question)
        if answer is None and sym_node.has_hint():
            answer = self._answer_for_derived_size(question)
        if answer is None and sym_node.has_hint():
            answer = self._answer_for_quotients(question)
        if answer is None:
            return super().evaluate_sym_node(sym_node, size_oblivious, fallback_value)
        # With a fallback value, PyTorch says that this answer's path is right for any size.
        is_general = size_oblivious or (sym_node.is_bool() and bool(answer) is fallback_value)
        purpose = Purpose.SHORTCUT if is_general else purpose_of_question()
        if purpose is Purpose.SHORTCUT and not _is_about_emptiness(question):
            return answer
        if not sym_node.has_hint():  # With a size from the data in it, it cannot be a guard itself.
            self.exclude_one(map(self._as_size, self._open(question)))
            return answer
        guards = len(self.guards)
        result = super().evaluate_sym_node(sym_node, size_oblivious, fallback_value)
        if len(self.guards) > guards:
            self._assumed += [] if purpose is Purpose.CHECK else [self.guards[-1].expr]
            self._narrow_ranges(self.guards[-1].expr)
        return result

    def exclude_one(self, sizes: Iterable[int | torch.SymInt]) -> None:
        """Guards that none of these is 1, unless it is in the example."""
        for size in sizes:
            if isinstance(size, torch.SymInt) and size.node.has_hint():
                bool(size == 1)

    def refused_ones(self) -> list[frozenset[sympy.Symbol]]:
        """The smallest sets of symbols that break a guard by being 1 together."""
        found: list[frozenset[sympy.Symbol]] = []
        for condition in map(self.replace, self._assumed):
            for ones in _subsets(self._open(condition)):
                is_new = not any(smaller <= ones for smaller in found)
                if is_new and not self._holds(condition, dict.fromkeys(ones, 1)):
                    found.append(ones)
        return found

    def accepts(self, values: Mapping[sympy.Symbol, int]) -> bool:
        """Symbols that are left out have their examples."""
        return all(value in self.var_to_range[s] for s, value in values.items()) and all(
            self._holds(self.replace(guard.expr), values) for guard in self.guards
        )

    def value_at(self, expr: sympy.Basic, values: Mapping[sympy.Symbol, int]) -> Any:
        numbers = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        return expr.xreplace({**self.backed_var_to_val, **numbers})

    def _as_size(self, symbol: sympy.Symbol) -> int | torch.SymInt:
        return self.create_symintnode(symbol, hint=int(self.backed_var_to_val[symbol]))

    def _holds(self, condition: sympy.Basic, values: Mapping[sympy.Symbol, int]) -> bool:
        try:
            return self.value_at(condition, values) not in (sympy.false, False)
        except (ZeroDivisionError, AssertionError):  # PyTorch's Mod asserts its operands' signs.
            return False

    def _open(self, expr: sympy.Basic) -> list[sympy.Symbol]:
        symbols = expr.free_symbols
        return [symbol for symbol in self._sizes if symbol in symbols]

    def _answer_above_one(self, question: sympy.Basic) -> Any:
        """The answer for sizes from 2 on, if there is one and it is in doubt at 1."""
        small = [s for s in self._open(question) if self.var_to_range[s].lower == 1]
        if not small or static_value(self, question) is not None:
            return None
        ranges = {symbol: self.var_to_range[symbol] for symbol in question.free_symbols}
        ranges |= {symbol: range_from(2, ranges[symbol]) for symbol in small}
        return static_value(self, question, ranges)

    def _answer_for_derived_size(self, question: sympy.Basic) -> Any:
        """The same for whether a size such as `n - 1` is 1, if it is larger in the example."""
        if not question.is_Relational or not question.rhs.is_Integer or not self._open(question):
            return None
        size = question.lhs
        if (
            type(size).__name__.endswith("Mod")
            or not size.is_integer
            or self.value_at(size, {}) < 2
        ):
            return None
        at_one, *above = (question.func(n, question.rhs) for n in (1, 2, 3, sympy.oo))
        return above[0] if question.rhs in (1, 2) and {*above} == {~at_one} else None

    def _answer_for_quotients(self, question: sympy.Basic) -> Any:
        """The same where sizes such as `(n + 1) // 2` are parts of the question."""
        quotients = [x for x in question.atoms(sympy.Function) if type(x).__name__ == "FloorDiv"]
        sizes = {
            quotient: sympy.Symbol(f"quotient{n}", integer=True, positive=True)
            for n, quotient in enumerate(sorted(quotients, key=str))
            if self._open(quotient) and self.value_at(quotient, {}) >= 2
        }
        if not sizes or not question.is_Relational:
            return None
        asked = question.xreplace(sizes)
        if not asked.free_symbols or not asked.free_symbols <= {*sizes.values()}:
            return None
        unbounded = self.var_to_range[self._open(question)[0]].unknown_int()

        def answer_from(least: int) -> Any:
            ranges = dict.fromkeys(asked.free_symbols, range_from(least, unbounded))
            return static_value(self, asked, ranges)

        return answer_from(2) if answer_from(1) is None else None

    def _narrow_ranges(self, guard: sympy.Basic) -> None:
        """Turns `n != 1` into a range, which both PyTorch and the compiler reason with."""
        for symbol in self._open(guard):
            try:
                at_one = static_value(self, guard.xreplace({symbol: sympy.Integer(1)}))
            except (ZeroDivisionError, AssertionError):
                at_one = sympy.false
            if at_one is sympy.false:
                self.evaluate_expr(sympy.Ge(symbol, 2))


def squeezed_sizes(calls: Sequence[Call]) -> Iterator[int | torch.SymInt]:
    """Those that the model would drop if they were 1. PyTorch's trace keeps them unasked."""
    for call in calls:
        if call.name in _SQUEEZES and (sizes := call.operands[0].shape):
            given = (*call.args[1:], *(v for k, v in call.kwargs.items() if k in ("dim", "axis")))
            dims = given[0] if given and isinstance(given[0], Sequence) else given
            # An in-place squeeze has already moved the dims.
            yield from [sizes[dim] for dim in dims] if given and call.name != "squeeze_" else sizes


def _subsets(symbols: Sequence[sympy.Symbol]) -> Iterator[frozenset[sympy.Symbol]]:
    for count in range(1, len(symbols) + 1):
        yield from map(frozenset, itertools.combinations(symbols, count))


def _is_about_emptiness(question: sympy.Basic) -> bool:
    """Such as whether x[1:] is empty. Eager treats empty tensors apart in too many places."""
    if not isinstance(question, (sympy.Eq, sympy.Ne)) or question.rhs != 0:
        return False
    return not type(question.lhs).__name__.endswith("Mod")  # That asks about divisibility.
