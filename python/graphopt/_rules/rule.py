"""graphopt.rule: traces two functions, and writes them in the language of rule files."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphopt._errors import UnsupportedError
from graphopt._files import write_atomically
from graphopt._rules.forms import FLOATS, Form, FormTracer

_USUAL_RANKS = (2, 3, 4)


@dataclass(frozen=True)
class Rule:
    """A rule for the `rules` option of torch.compile. `text` is what a rule file would hold."""

    name: str
    text: str

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.text.encode())


def rule(
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    example_args: Sequence[Any],
    *,
    name: str | None = None,
) -> Rule:
    """A rule that replaces what `pattern` computes with what `replacement` does.

    It applies at any sizes, and at the other ranks and floating dtypes at which both functions can
    be traced, under autocast too. A float among the arguments stands for any number.
    """
    name = name or re.sub(r"\W+", "", getattr(pattern, "__name__", "rule"))
    if not name.isidentifier():
        raise ValueError(f"a rule's name must be an identifier, not {name!r}")
    args = list(example_args)
    tracer = FormTracer(pattern, replacement, _parameter_names(pattern, len(args)), args)
    # A float is recognized in a graph by its value. With other values the text must be the same, or
    # else a number in it was computed from one of them.
    if (
        any(isinstance(arg, float) for arg in args)
        and tracer.trace(args, seed=0.2718) != tracer.own
    ):
        raise UnsupportedError(
            f"rule '{name}' computes with one of its float arguments in Python; pass the result "
            "as the argument instead, or write a rule file"
        )
    return Rule(name, _write(name, _forms(tracer, args), tracer.lead))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin
        return [f"arg{n}" for n in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"arg{n}" for n in range(count)]


def _forms(tracer: FormTracer, args: list[Any]) -> list[tuple[Form, list[torch.dtype]]]:
    """Each with the dtypes of the leading tensor that it is for, or none for all."""
    if tracer.lead is None:
        return [(tracer.own, [])]
    lead = args[tracer.names.index(tracer.lead)]
    dtypes_of = {tracer.own: [lead.dtype]}
    for dtype in (each for each in FLOATS if each != lead.dtype):
        with contextlib.suppress(Exception):  # The functions need not take every dtype.
            dtypes_of.setdefault(tracer.trace(_converted(args, lead, dtype)), []).append(dtype)
    trials = [(_converted(args, lead, dtypes[0]), dtypes, False) for dtypes in dtypes_of.values()]
    forms = [*dtypes_of.items()]
    with contextlib.suppress(Exception):
        wide = _converted(args, lead, torch.float32)
        forms.append((tracer.trace(wide, autocast=True), []))
        trials.append((wide, [], True))
    for examples, dtypes, autocast in trials:
        for others in _at_other_ranks(examples, lead):
            with contextlib.suppress(Exception):  # Nor need they take every rank.
                form = tracer.trace(others, autocast=autocast)
                # softmax(1) is softmax(-1) only on a matrix.
                if form.axes == tracer.own.axes or form.axes[0] == form.axes[1]:
                    forms.append((form, dtypes))
    # The forms for autocast come last, so that the others take the operands that it has cast.
    forms.sort(key=lambda form: not form[1])
    return [(form, dtypes if len(dtypes) < len(FLOATS) else []) for form, dtypes in forms]


def _converted(args: list[Any], lead: Tensor, dtype: torch.dtype) -> list[Any]:
    def convert(x: Tensor) -> Tensor:
        return x.new_empty(x.shape, dtype=dtype, requires_grad=x.requires_grad)

    return [convert(x) if isinstance(x, Tensor) and x.dtype == lead.dtype else x for x in args]


def _at_other_ranks(args: list[Any], lead: Tensor) -> Iterator[list[Any]]:
    """Dims come and go in front, for the tensors that start as the leading one does."""
    alike = [
        n
        for n, x in enumerate(args)
        if isinstance(x, Tensor) and x.ndim == lead.ndim and x.shape[:1] == lead.shape[:1]
    ]
    # A square weight looks like one of them, so the first is also tried alone.
    for changing in [alike, alike[:1]] if len(alike) > 1 else [alike]:
        for rank in (each for each in _USUAL_RANKS if each != lead.ndim):
            others = list(args)
            for n in changing:
                sizes = [3] * rank + [*args[n].shape]
                others[n] = args[n].new_empty(sizes[-rank:], requires_grad=args[n].requires_grad)
            yield others


def _write(name: str, forms: list[tuple[Form, list[torch.dtype]]], lead: str | None) -> str:
    def among(tensor: str | None, dtypes: list[torch.dtype]) -> str:
        return " or ".join(f"{tensor}.dtype == {str(x).removeprefix('torch.')}" for x in dtypes)

    cases: dict[str, dict[str, None]] = {}
    rules = []
    for form, dtypes in forms:
        for schema, case, generic in form.shape_cases:
            condition = f" where {among(generic, dtypes)}" if generic and dtypes else ""
            cases.setdefault(schema, {})[case + condition] = None
        lines = [*form.pattern, *([f"where {among(lead, dtypes)}"] if dtypes else []), *form.rest]
        rules.append(f"rule {name}({', '.join(form.parameters)}):\n{_indented(lines)}")
    ops = "".join(f"op {schema}:\n{_indented([*lines])}\n" for schema, lines in cases.items())
    return f"version 1\n\n{ops}" + "\nalso ".join(rules)


def _indented(lines: list[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)
